"""The commands."""

from dataclasses import asdict
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from lazybridge_worker.cli.parameters import (
    BY_FORMS,
    EXPLODE_HELP,
    FLOWER_PORT,
    OUTPUT_HELP,
    TARGET_HELP,
    Attach,
    BatchName,
    By,
    Column,
    Concurrency,
    Detach,
    DryRun,
    Explode,
    Fresh,
    Json,
    Limit,
    MaxCost,
    Name,
    Output,
    Port,
    RedoRows,
    RedoStages,
    Rpm,
    Source,
    Tpm,
    WithFlower,
    Workers,
    deadline_in,
    limits_of,
    seconds_of,
)
from lazybridge_worker.cli.signals import interrupt_on_signals
from lazybridge_worker.cli.target import Target
from lazybridge_worker.cli.terminal import print_json, say, start_logging
from lazybridge_worker.errors import UsageError

app = Typer(
    help="Run batches of prompts through durable chains of LLM agents, on Celery.",
    epilog="Exit status: 0 all rows done; 1 some failed; 2 bad usage or input; 3 paused; 4 rows wait; 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command(short_help="Run every row of a file. The same command again resumes.")
def run(
    target: Annotated[str, Argument(metavar="TARGET", help=TARGET_HELP)],
    source: Source,
    output: Output = None,
    explode: Explode = False,
    name: Name = None,
    column: Column = None,
    attach: Attach = None,
    concurrency: Concurrency = None,
    workers: Workers = 1,
    limit: Limit = None,
    dry_run: DryRun = False,
    fresh: Fresh = False,
    redo: RedoStages = None,
    redo_rows: RedoRows = None,
    max_cost: MaxCost = None,
    by: By = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    flower: WithFlower = False,
    flower_port: Port = FLOWER_PORT,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Run every row of INPUT through TARGET.

    The same command again resumes: it retries failed rows, and pays only for what is new or has changed.
    """
    from lazybridge_worker.cli import run_command

    pipeline, rows = Target.parse(target), run_command.Rows(source, column, limit, fresh, name, attach)
    if dry_run:
        return run_command.dry_run(pipeline, rows, as_json, redo, redo_rows, by and deadline_in(by))
    limits = limits_of(concurrency, max_cost, by, rpm, tpm)
    command = run_command.BatchCommand(detach, flower_port if flower else None, as_json, redo, redo_rows, explode)
    raise Exit(command.run(pipeline, rows, output, workers, limits))


@app.command(short_help="Continue a batch from its stored rows and options.")
def resume(
    batch: BatchName,
    target: Annotated[str | None, Option("--target", metavar="TARGET", help=TARGET_HELP)] = None,
    output: Output = None,
    explode: Annotated[bool | None, Option("--explode/--no-explode", help=EXPLODE_HELP)] = None,
    concurrency: Concurrency = None,
    workers: Annotated[int | None, Option(metavar="N", min=0, help="Local worker processes.")] = None,
    redo: RedoStages = None,
    redo_rows: RedoRows = None,
    max_cost: MaxCost = None,
    by: By = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    flower: WithFlower = False,
    flower_port: Port = FLOWER_PORT,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Continue a batch, retrying its failed rows. What is not given stays as it was."""
    from lazybridge_worker.cli.run_command import BatchCommand

    limits = limits_of(concurrency, max_cost, by, rpm, tpm)
    raise Exit(
        BatchCommand(detach, flower_port if flower else None, as_json, redo, redo_rows, explode).resume(
            batch, target, output, workers, limits
        )
    )


@app.command(short_help="Run several pipelines on the same rows, and say which is better.")
def compare(
    targets: Annotated[list[str], Argument(metavar="TARGET TARGET...", help=TARGET_HELP)],
    source: Source,
    score: Annotated[
        str | None, Option(metavar="TARGET", help="Gives each answer a number or a truth value. Higher is better.")
    ] = None,
    sample: Annotated[
        int | None, Option(metavar="N", help="Run only N rows, drawn at random. A larger sample holds the smaller.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Which sample is drawn.")] = 0,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Write an .html report.")] = None,
    name: Name = None,
    column: Column = None,
    attach: Attach = None,
    concurrency: Concurrency = None,
    workers: Workers = 1,
    limit: Limit = None,
    dry_run: DryRun = False,
    fresh: Fresh = False,
    redo: RedoStages = None,
    redo_rows: RedoRows = None,
    max_cost: MaxCost = None,
    by: By = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    flower: WithFlower = False,
    flower_port: Port = FLOWER_PORT,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Run the rows of INPUT through each TARGET, and measure the others against the first.

    What they share is paid for once, and the winner's full run reuses its replies. The same command again resumes.
    """
    from lazybridge_worker.cli import compare_command
    from lazybridge_worker.cli.run_command import Rows

    if len(targets) < 2:
        raise UsageError("Give two or more pipelines and then the input, as in: compare p.py:old p.py:new rows.csv")
    first, *others = map(Target.parse, targets)
    target = first._replace(others=tuple(others), scorer=None if score is None else Target.parse(score))
    rows = Rows(source, column, limit, fresh, name, attach)
    if dry_run:
        return compare_command.dry_run(target, rows, sample, seed, as_json, redo, redo_rows, by and deadline_in(by))
    limits = limits_of(concurrency, max_cost, by, rpm, tpm)
    command = compare_command.CompareCommand(detach, flower_port if flower else None, as_json, redo, redo_rows, None)
    raise Exit(command.compare(target, rows, sample, seed, output, workers, limits))


@app.command()
def status(
    batch: Annotated[str | None, Argument(metavar="[BATCH]", help="With none, all are listed.")] = None,
    as_json: Json = False,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date while the batch is active.")] = False,
) -> None:
    """List the batches, or show one by stage."""
    from lazybridge_worker.cli.status_command import report

    report(batch, as_json, watch)


@app.command()
def show(
    batch: BatchName, row: Annotated[int, Argument(metavar="ROW", help="Rows count from 1.")], as_json: Json = False
) -> None:
    """Show every call that was made for one row."""
    from lazybridge_worker.cli import views
    from lazybridge_worker.client.batch import open_batch

    trace = open_batch(batch).show(row)
    print_json(asdict(trace)) if as_json else views.show(views.trace(trace))


@app.command()
def export(
    batch: BatchName,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help=OUTPUT_HELP)],
    status: Annotated[
        str | None, Option("--status", metavar="STATUS", help="Only these rows: failed, or failed,pending.")
    ] = None,
    explode: Explode = False,
) -> None:
    """Write a batch's results so far."""
    from lazybridge_worker.client.batch import open_batch

    interrupt_on_signals()  # so that no partial file is left
    open_batch(batch).export(output, status=status, explode=explode)


@app.command(short_help="Write one HTML page about a batch, or comparing several.")
def report(
    batches: Annotated[list[str], Argument(metavar="BATCH...", help="Several are compared with the first.")],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="An .html file.")],
    score: Annotated[str | None, Option(metavar="STEP", help="The step of each batch that scores a row.")] = None,
) -> None:
    """Write one HTML page, to open or to send: totals, stages, errors, and rows with their traces."""
    from lazybridge_worker.client.report import report_batches

    interrupt_on_signals()  # so that no partial file is left
    report_batches(output, batches, score)
    say(f"Wrote {output}.")


@app.command(short_help="Approve, correct or reject the drafts that wait for a person.")
def review(
    batch: BatchName,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="SHEET", help="Write them to a .xlsx, .csv or .tsv file.")
    ] = None,
    sheet: Annotated[
        str | None, Option("--apply", metavar="SHEET", help="Record a filled-in sheet's decisions.")
    ] = None,
) -> None:
    """Go through the drafts that wait for a person, here or in a sheet for a colleague."""
    from lazybridge_worker.cli import review_command

    raise Exit(review_command.review(batch, output, sheet))


@app.command()
def pause(batch: BatchName) -> None:
    """Start no more calls until the batch is resumed."""
    from lazybridge_worker.client.batch import open_batch

    (found := open_batch(batch)).pause()
    say(f"{batch} is {found.status().state}.")


@app.command()
def deadline(batch: BatchName, by: Annotated[str, Argument(metavar="TIME", help=BY_FORMS)]) -> None:
    """Change a running batch's --by."""
    from lazybridge_worker.client.batch import open_batch
    from lazybridge_worker.flow.display import shown_time

    (found := open_batch(batch)).finish_by(deadline_in(by))
    at = found.status().deadline
    say(f"{batch} is to finish by {shown_time(at)}." if at else f"{batch} has no deadline, so its calls go live.")


@app.command()
def cancel(batch: BatchName) -> None:
    """Give up the unfinished rows, keeping all that was paid for."""
    from lazybridge_worker.cli.run_command import open_to_stop

    (found := open_to_stop(batch)).cancel()
    say(f"{batch} is {found.status().state}.")


@app.command()
def delete(
    batch: Annotated[str | None, Argument(metavar="[BATCH]", help="The batch's name.")] = None,
    older_than: Annotated[
        str | None, Option(metavar="AGE", help="Every batch and submitted run untouched for this long, such as 30d.")
    ] = None,
) -> None:
    """Remove a batch with its checkpoints and results."""
    from lazybridge_worker.cli.run_command import open_to_stop
    from lazybridge_worker.client.batch import delete_older_than

    if batch is not None and older_than is None:
        open_to_stop(batch).delete()
        say(f"Deleted {batch}.")
    elif older_than is not None and batch is None:
        say(f"Batches and submitted runs deleted: {delete_older_than(seconds_of(older_than)):,}")
    else:
        raise UsageError("Give either a batch's name or --older-than.")


@app.command()
def worker(
    targets: Annotated[list[str], Argument(metavar="TARGET...", help=TARGET_HELP)],
    concurrency: Annotated[int, Option(metavar="N", min=1, help="Stages in flight in each process.")] = 1000,
    processes: Annotated[int, Option(metavar="N", min=0, help="Supervised processes. 0 serves in this one.")] = 1,
    queue: Annotated[list[str] | None, Option(metavar="NAME", help="Take only this queue. It can be repeated.")] = None,
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Option(case_sensitive=False)] = "info",
) -> None:
    """Serve these pipelines as a long-lived Celery worker."""
    from lazybridge_worker.cli.worker_command import work

    raise Exit(work([Target.parse(each) for each in targets], concurrency, processes, queue or [], log_level.upper()))


@app.command()
def flower(
    port: Port = FLOWER_PORT,
    address: Annotated[str, Option(metavar="HOST", help="Any but loopback needs authentication.")] = "127.0.0.1",
    basic_auth: Annotated[
        str | None, Option(metavar="USER:PASSWORD", help="LAZYBRIDGE_FLOWER_AUTH keeps it out of the process list.")
    ] = None,
) -> None:
    """Watch the workers and their stages in Flower."""
    from lazybridge_worker.cli.in_process import serve_flower

    start_logging("WARNING")
    serve_flower(address, port, lambda: say(f"Flower is ready at http://{address}:{port}"), basic_auth)
