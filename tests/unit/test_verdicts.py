import random

import pytest

from lazybridge_worker.flow.verdicts import model_verdict, structured_verdict

APPROVALS = [
    *("approved", "APPROVE", "Accepted.", "Passed!", "OK", "Yes.", "LGTM", "**Approved**", '"approved"', "true"),
    *("### Verdict\n\nApproved", "Decision: accepted", "Approved: no issues found", "approved\n\nIt does the task."),
    *("<think>Rejected? No.</think>approved", '{"approved": true, "reason": "Not too long."}', '{"passed": true}'),
    '```json\n{"verdict": "approved"}\n```',
]
REJECTIONS = [
    *("rejected", "**Rejected**: no citations", "Not approved.", "No.", "FAIL - thin", "Try again.", "false"),
    *("Okay, let me check.\n\nRejected.", "Rejected. It cannot be approved.", '{"approved": false}'),
]
UNCLEAR = [
    *(
        "",
        "1",
        "Hmm.",
        "Pass/Fail: Fail",
        "Approved? No.",
        "Approved: nein",
        "Approved ❌",
        "~~approved~~",
        "OK but no",
        "!approved",
    ),
    *(
        "Approved. Scratch that, the date is off.",
        "Approved with changes",
        "Yes, it invents a source.",
        "Passed 2 of 4",
    ),
    *("Rejected: none", "Rejected? No.", "Rejected. On reflection, approved.", "No issues.", "<think>approved"),
    *('{"status": "ok"}', '{"ok": true, "correct": false}', '{"approved": true, "verdict": "rejected"}', "{broken"),
    *('{"approved": true, "approved": false}', '{"approved": true} is what I cannot say {}', '{"approved": "maybe"}'),
]


@pytest.mark.parametrize(("replies", "reading"), [(APPROVALS, True), (REJECTIONS, False), (UNCLEAR, None)])
def test_a_verdict_is_clear_or_it_is_not_read(replies, reading):
    assert [reply for reply in replies if model_verdict(reply).approved is not reading] == []


def test_one_unknown_word_anywhere_stops_an_approval():
    chance = random.Random(0)
    for _ in range(500):
        words = chance.choice([each for each in APPROVALS if not set(each) & set("{<")]).split(" ")
        words.insert(chance.randint(0, len(words)), "".join(chance.choices("bcdfghjkqxz否", k=chance.randint(1, 6))))
        assert model_verdict(" ".join(words)).approved is not True


@pytest.mark.parametrize(
    ("reply", "reading"),
    [
        ('Here is my verdict:\n```json\n{"approved": true, "reason": "No errors."}\n```', True),
        ('{"approved": false, "reason": "Thin."}', False),
        ("approved", True),
        ('I would say {"approved": true}, were it right.', None),
        ('The output says {"approved": true}. Mine: {"approved": false}', None),
        ('{"reason": "Fine."}', None),
        ('Format: {"approved": true, "reason": "..."}. My verdict: denied.', None),
        ('{"approved": true, "reason": "Fine."}\nCorrection: the sum is wrong.', None),
        ('Nein. {"approved": true, "reason": ""}', None),
        ('{"approved": true, "reason": ""} REJECTED {x}', None),
        ('The sum is wrong. {"approved": false, "reason": "Sum."}', False),
    ],
)
def test_a_structured_approval_stands_only_among_words_known_to_be_harmless(reply, reading):
    assert structured_verdict(reply).approved is reading


@pytest.mark.parametrize("piece", [" ", "-", "\n", "the ", "verdict: ", "{", "no "])
def test_a_long_verdict_is_read_in_one_pass(piece):
    for start in ("", "approved ", "rejected", "no", "again"):
        assert structured_verdict(start + piece * 100_000 + "x?").approved is not True
