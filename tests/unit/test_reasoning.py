import pytest

from lazybridge_worker.flow.reasoning import without_reasoning


@pytest.mark.parametrize(
    "reply",
    [
        "<think>\nIs it four?\n</think>\n\nFour",
        "\n<THINKING>hm</THINKING>Four",
        "<think></think><reasoning>again</reasoning> Four",
        "<think>I end with `</think>` soon.</think>Four",
        "[THINK]hm[/THINK]Four",
        "◁think▷hm◁/think▷Four",
        'They ask for "2 + 2".\n</think>\n\nFour',
        "It is four.</think>Four",
        "It is four. </think>\n\nFour",
        "</think>Four",
        '<think effort="high">hm</think>Four',
    ],
)
def test_leading_reasoning_is_dropped(reply):
    assert without_reasoning(reply) == "Four"


@pytest.mark.parametrize(
    "reply",
    [
        "  Four\n",
        "The tag </think> ends it.",
        "It ends with </think>",
        "Write `</think>` there.",
        '<answer>Four</answer>\n<reasoning step="1">2 + 2</reasoning>\n<unit>cats</unit>',
        "Wrap it as <think>this</think>\n\nand go on.",
        '{"tag": "a</think>b"}',
        '{\n  "text": "say \\"x</think>"\n}',
        "```xml\nwords\n</think>\n```",
    ],
)
def test_text_that_mentions_a_tag_is_left_alone(reply):
    assert without_reasoning(reply) == reply


def test_reasoning_that_never_ends_is_no_answer():
    assert without_reasoning("<think>Let me see") == ""


def test_many_tags_are_read_in_one_pass():
    assert without_reasoning("<think>a</think>" * 50_000 + "Four") == "Four"
