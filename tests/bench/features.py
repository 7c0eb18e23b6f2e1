"""What only a stored batch can do, from Python and from the command line."""

import subprocess
from itertools import product

from lazybridge_worker import compare, open_batch
from lazybridge_worker.files import read_rows, write_records
from lazybridge_worker.testing.standin import StandIn
from tests.bench import pipelines
from tests.bench.alone import check, quietly, run_command, scratch, timed, write_rows
from tests.bench.ours import COMMAND
from tests.bench.workload import prompt

SIZES = 500, 5000
WAITS_FOR_REVIEW = 4  # the exit status


def features(options):
    """Approvals, comparisons, redo, deadlines and exploded lists, at one size and ten times it."""
    print(f"\nRows/s{'':28}{'rows':>7}{'Python':>9}{'command':>9}")
    jobs = approvals, comparing, redoing, by_a_deadline, exploding
    with StandIn() as standin:
        for job, rows in product((job for job in jobs if not options.only or job.__name__ in options.only), SIZES):
            texts, seconds = list(map(prompt, range(rows))), []
            for by_command in False, True:
                with scratch(**standin.env):
                    write_rows("in.jsonl", texts)
                    seconds.append(dict(job(texts, by_command)))
            for step in seconds[0]:
                rates = (f"{rows / each[step]:9,.0f}" for each in seconds)
                print(f"{step:34}{rows:7}{''.join(rates)}", flush=True)


def _run(target, by_command, status=0, **options):
    """To its end, or until only waiting rows are left. Returns the outputs."""
    if by_command:
        command = run_command(target, "in.jsonl", *(f"--{name}={value}" for name, value in options.items()))
        assert subprocess.run(command, capture_output=True, check=False).returncode == status
    else:
        batch = getattr(pipelines, target).batch("in.jsonl", name="b", progress=False, **options)
        batch.wait()
        batch.export("out.jsonl")
    return (row["output"] for row in read_rows("out.jsonl"))


def _timed_and_checked(target, texts, by_command, **options):
    return timed(lambda: check(target, texts, _run(target, by_command, **options)))


def approvals(texts, by_command):
    yield "run until all rows wait", timed(_run, "approved", by_command, WAITS_FOR_REVIEW)
    review, batch = [*COMMAND, "review", "b"], open_batch("b")
    yield "write the sheet", timed(quietly, *review, "-o", "s.csv") if by_command else timed(batch.write_sheet, "s.csv")
    decided = [{"id": line["id"], "decision": "approve"} for line in read_rows("s.csv")]
    write_records("d.csv", ["id", "decision"], decided)
    yield "apply it", timed(quietly, *review, "--apply", "d.csv") if by_command else timed(batch.apply_sheet, "d.csv")
    yield "run the approved rows", _timed_and_checked("approved", texts, by_command)


def comparing(texts, by_command):
    def in_python():
        variants = {"trivial": pipelines.trivial, "verify": pipelines.verify}
        compare(variants, "in.jsonl", score=pipelines.length, name="b", progress=False)

    old, new, scorer = (f"tests.bench.pipelines:{name}" for name in ("trivial", "verify", "length"))
    command = [*COMMAND, "compare", old, new, "in.jsonl", "--score", scorer, "--name=b"]
    yield "compare two variants, with scores", timed(quietly, *command) if by_command else timed(in_python)
    assert open_batch("b").status().done == len(texts)


def redoing(texts, by_command):
    _run("trivial", by_command)
    yield "run again, with nothing to do", _timed_and_checked("trivial", texts, by_command)
    yield "redo the second of three stages", _timed_and_checked("trivial", texts, by_command, redo="b")


def by_a_deadline(texts, by_command):
    yield "one model call, by a deadline", _timed_and_checked("one_call", texts, by_command, by="3d")


def exploding(texts, by_command):
    _run("listed", by_command)
    command = [*COMMAND, "export", "b", "-o", "items.jsonl", "--explode"]
    export = open_batch("b").export
    yield (
        "export three items a row",
        timed(quietly, *command) if by_command else timed(export, "items.jsonl", explode=True),
    )
    assert sum(1 for _ in read_rows("items.jsonl")) == 3 * len(texts)
