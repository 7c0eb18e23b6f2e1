"""Run batches on real processes, with default settings, while workers and servers fail. Prints a Markdown table."""

import argparse
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.chaos.rig import open_rig
from tests.chaos.scenarios import PROMISED_RECOVERY_SECONDS, SCENARIOS
from tests.chaos.soak import Soak
from tests.support.servers import PostgresServer


def attempt(play, postgres, seed):
    """Its Findings; or None, after saying why and where the logs are."""
    folder = Path(tempfile.mkdtemp(prefix="lazybridge-chaos-"))
    try:
        with open_rig(folder, postgres, seed) as rig:
            findings = play(rig)
    except Exception:
        print(f"{traceback.format_exc()}The logs are in {folder}.", file=sys.stderr)
        return None
    shutil.rmtree(folder)
    return findings


def report(scenario, postgres, seed):
    findings = attempt(scenario.play, postgres if scenario.on_postgres else None, seed)
    repeated, allowed, seconds = findings or ("", "", None)
    verdict = "FAILED" if not findings else "TOO SLOW" if (seconds or 0) > PROMISED_RECOVERY_SECONDS else "passed"
    recovery = "" if seconds is None else f"{seconds:.1f} s"
    show(scenario.fault, recovery, repeated, "cut ones" if allowed is None else allowed, verdict)
    return verdict == "passed"


def show(fault, recovery, repeated, allowed, verdict):
    print(f"| {fault:39} | {recovery:>8} | {repeated:>8} | {allowed:>8} | {verdict:8} |", flush=True)


def soak(rig, rows, faults):
    began, running = time.monotonic(), Soak(rig, rows, faults)
    findings = running.run()
    print(f"\nSoak: {rows:,} rows ended right and once in {time.monotonic() - began:.0f} s, under {faults} faults.")
    print(f"{rig.billed:,} calls were billed, and {findings.repeated:,} of them were repeats.")
    print(f"The workers that were killed or frozen had {findings.allowed:,} in flight.")
    for fault, times in running.injected.most_common():
        print(f"{times:5} {fault}")
    return findings


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the faults whose names hold this; 'soak' for none")
    parser.add_argument("--soak", action="store_true", help="then run one large batch under random faults")
    parser.add_argument("--rows", type=int, default=100_000, help="of the soak (default: %(default)s)")
    parser.add_argument("--faults", type=int, default=100, help="of the soak (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="picks the faults and their moments (default: %(default)s)")
    options = parser.parse_args()
    chosen = [scenario for scenario in SCENARIOS if options.only.lower() in scenario.fault.lower()]
    if not (chosen or options.soak):
        parser.error(f"no fault's name holds {options.only!r}")
    if not PostgresServer.program:
        parser.error("PostgreSQL is not installed")
    for scenario in chosen:
        if not scenario.can_run:
            parser.error(f"{scenario.fault!r} needs a program that is not installed")
    with PostgresServer() as postgres:
        if chosen:
            show("Fault", "Recovery", "Repeated", "Allowed", "Result")
            show(*["---"] * 5)
        passed = [report(scenario, postgres, options.seed) for scenario in chosen]
        if options.soak:
            passed.append(attempt(lambda rig: soak(rig, options.rows, options.faults), postgres, options.seed))
    sys.exit(0 if all(passed) else 1)


main()
