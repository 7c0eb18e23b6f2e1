"""`review`: deciding the drafts that wait for a person, at the terminal or through a sheet."""

import os
import shlex
import subprocess
import sys
import termios
import tty
from pathlib import Path
from select import select
from tempfile import TemporaryDirectory

from lazybridge_worker.cli.signals import interrupt_on_signals
from lazybridge_worker.cli.terminal import Exit, say
from lazybridge_worker.cli.views import command, waiting_for_a_person
from lazybridge_worker.client.batch import Batch, open_batch
from lazybridge_worker.client.waiting import Waiting
from lazybridge_worker.errors import DecisionRefused, UsageError
from lazybridge_worker.flow.display import counted, printable, shortened

CHOICES = "[a]pprove, [e]dit and approve, [r]eject, [s]kip, [q]uit: "
LONGEST_TASK = 1000
PASTE_SECONDS = 0.05  # between the pieces of one paste


def review(name: str, output: str | None, sheet: str | None) -> Exit:
    if output is not None and sheet is not None:
        raise UsageError("Give either -o, to write a sheet, or --apply, to read one back.")
    batch, status = open_batch(name), Exit.DONE
    interrupt_on_signals()  # so that no partial file is left
    if output is not None and (written := batch.write_sheet(output)):
        say(f"{counted(written, 'draft')} written to {output}")
        say("Fill in `decision` with approve or reject, and `note` or `correction` where needed.")
        say(f"To read it back: {command('review', name, '--apply', output)}")
        return status
    if sheet is not None:
        if (status := _apply(batch, sheet)) is Exit.BAD_USAGE:
            return status
    elif output is None:
        try:
            for item in batch.waiting():
                _decide(item)
        except EOFError:
            print()
        except KeyboardInterrupt:
            status = Exit.INTERRUPTED
    _say_what_is_next(batch)
    return status


def _apply(batch: Batch, sheet: str) -> Exit:
    try:
        applied = batch.apply_sheet(sheet)
    except UsageError as error:
        say(f"Error: {error}")  # a line for each problem
        return Exit.BAD_USAGE
    counts = {"approved": applied.approved, "corrected": applied.corrected, "rejected": applied.rejected}
    counts |= {"already recorded": applied.repeated, "with a note but no decision": applied.undecided}
    counts["left out"] = applied.left_out
    summary = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    say(f"{sheet}: {summary or 'no decision is filled in'}.")
    for reason in applied.reasons:
        say(reason)
    return Exit.SOME_FAILED if applied.left_out else Exit.DONE


def _decide(item: Waiting) -> None:
    """Raises EOFError if the person has had enough."""
    print(printable(f"\nRow {item.row}, at {item.stage}"))
    _quote("task", shortened(item.task, LONGEST_TASK))
    if item.problem:
        _quote("problem", item.problem)
    _quote("draft", item.text)
    text = item.text
    while True:
        try:
            match input(CHOICES).strip().lower():
                case "a" | "approve":
                    return item.approve()
                case "r" | "reject":
                    return item.reject(f"{input('What is to change? ')}\n{_rest_of_paste()}")
                case "e" | "edit":
                    text = _edited(text if text.strip() else item.text)
                    _quote("correction", text)
                    if input("Approve this? [y/n]: ").strip().lower() in ("y", "yes"):
                        return item.approve(text)
                case "s" | "skip":
                    return None
                case "q" | "quit":
                    raise EOFError
        except DecisionRefused as refusal:
            return say(str(refusal))
        except UsageError as error:
            say(str(error))


def _rest_of_paste() -> str:
    """Its further lines would otherwise answer the questions about the next drafts."""
    if not sys.stdin.isatty():
        return ""
    terminal, pasted = sys.stdin.fileno(), b""
    mode = termios.tcgetattr(terminal)
    tty.setcbreak(terminal, termios.TCSANOW)  # so that an unfinished last line is read too
    try:
        while select([terminal], [], [], PASTE_SECONDS)[0] and (piece := os.read(terminal, 4096)):
            pasted += piece
    finally:
        termios.tcsetattr(terminal, termios.TCSANOW, mode)
    return pasted.decode(errors="replace")


def _quote(title: str, text: str) -> None:
    """Every line is marked, so that no draft can pass for this command's own words."""
    print(f"  {title}:", *(f"  | {line}" for line in printable(text).splitlines()), sep="\n")


def _edited(text: str) -> str:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    with TemporaryDirectory() as folder:
        path = Path(folder, "draft.txt")
        path.write_bytes(f"{text}\n".encode(errors="surrogatepass"))
        try:
            if status := subprocess.run([*shlex.split(editor), path], check=False).returncode:
                raise UsageError(f"{editor!r} ended with status {status}, so the edit was dropped.")
            return path.read_bytes().decode(errors="surrogatepass").removesuffix("\n")
        except UnicodeError:
            raise UsageError("The edit was not saved as UTF-8. Set the editor to that, and edit again.") from None
        except UsageError:
            raise
        except (OSError, ValueError) as error:
            raise UsageError(f"The draft could not be edited with {editor!r} ({error}). Check EDITOR.") from None


def _say_what_is_next(batch: Batch) -> None:
    status = batch.status()
    places = waiting_for_a_person(status)
    say(f"Still waiting for a person: {places}." if places else "No draft waits for a person.")
    if status.state == "active" and not status.unserved:
        say("Running workers go on with the rest.")
    elif status.state in ("active", "paused") and not status.only_waits_left:
        again = command("resume", batch.name) if batch.as_started().command else "start it again from Python"
        say(f"To continue: {again}")
