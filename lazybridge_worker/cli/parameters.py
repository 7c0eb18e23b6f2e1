"""The arguments and options that several commands take, and reading their values."""

from typing import Annotated

from typer import Argument, Option

from lazybridge_worker.errors import UsageError

FLOWER_PORT = 5555
TARGET_HELP = "file.py:name or package.module:name."
OUTPUT_HELP = "A .jsonl, .json, .csv, .tsv, .xlsx or .parquet file, or - for JSONL on standard output."

BatchName = Annotated[str, Argument(metavar="BATCH", help="The batch's name, as `status` lists it.")]
Output = Annotated[str | None, Option("--output", "-o", metavar="FILE", help=OUTPUT_HELP)]
Concurrency = Annotated[int | None, Option(metavar="N", help="Calls in flight, over all workers. 100 at first.")]
Workers = Annotated[int, Option(metavar="N", min=0, help="Local worker processes. 0 leaves it to running workers.")]
MaxCost = Annotated[
    str | None, Option(metavar="USD", help="Pause on spending this much in all. It stays until `none`.")
]
BY_FORMS = "12h, 3d, 08:00, a date and time, or `none`."
By = Annotated[str | None, Option(metavar="TIME", help=f"Finish by then, at half price through batch APIs: {BY_FORMS}")]
Rpm = Annotated[float | None, Option(metavar="N", help="Requests a minute, over all workers.")]
Tpm = Annotated[float | None, Option(metavar="N", help="Tokens a minute, over all workers.")]
WithFlower = Annotated[bool, Option("--flower", help="Run Flower on 127.0.0.1 while the batch runs.")]
Port = Annotated[int, Option(metavar="PORT", min=1, max=65535, help="Flower's port.")]
Detach = Annotated[bool, Option("--detach", help="Check and store the rows, then go on in the background.")]
EXPLODE_HELP = "Write a record for each item of a row's list."
Explode = Annotated[bool, Option("--explode", help=EXPLODE_HELP)]
RedoStages = Annotated[
    list[str] | None, Option("--redo", metavar="STAGE", help="Run this stage again. It can be repeated.")
]
RedoRows = Annotated[
    str | None, Option("--rows", metavar="ROWS", help="With --redo: only rows such as 3,10-20, or `detoured`.")
]
Source = Annotated[str, Argument(metavar="INPUT", help="A table, JSON or text file, or - for standard input.")]
Name = Annotated[str | None, Option(metavar="BATCH", help="By default, from the target and the input's path.")]
Column = Annotated[str | None, Option(metavar="NAME", help="The column that holds the prompt.")]
Attach = Annotated[
    str | None, Option(metavar="COLUMN", help="The column with each row's images or PDFs: paths, bytes or URLs.")
]
Limit = Annotated[int | None, Option(metavar="N", help="Run only the first N rows now. A full run reuses them.")]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would be reused and paid for. Spend nothing.")]
Fresh = Annotated[bool, Option("--fresh", help="Pay for new samples, reusing nothing.")]
Json = Annotated[bool, Option("--json", help="Print JSON on standard output.")]


def limits_of(
    concurrency: int | None, max_cost: str | None, by: str | None, rpm: float | None, tpm: float | None
) -> dict[str, object]:
    """Only those that were given. `none` lifts a budget or a deadline."""
    numbers = {"concurrency": concurrency, "rpm": rpm, "tpm": tpm}
    limits = {name: value for name, value in numbers.items() if value is not None} | _budget(max_cost)
    return limits if by is None else limits | {"by": deadline_in(by)}


def _budget(max_cost: str | None) -> dict[str, object]:
    if max_cost is None:
        return {}
    try:
        return {"max_cost": None if max_cost.strip().lower() == "none" else float(max_cost)}
    except ValueError:
        raise UsageError(f"--max-cost is {max_cost!r}. Give US dollars, such as 2.50, or none.") from None


def deadline_in(by: str) -> str | None:
    return None if by.strip().lower() == "none" else by


def seconds_of(age: str) -> float:
    from lazybridge_worker.runtime.deadlines.deadline import seconds_in

    if (seconds := seconds_in(age)) is not None:
        return seconds
    raise UsageError(f"--older-than is {age!r}. Give a number and one of s, m, h, d or w, such as 30d.")
