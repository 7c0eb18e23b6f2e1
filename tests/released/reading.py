"""What a user can read of a batch. The release recorded these, and today's code must give the same."""

import json
from pathlib import Path

STORES = Path(__file__).with_name("stores")
FOLDER = "$FOLDER"  # stands in the dumps for the user's working directory


def standing(batch):
    status = batch.status().to_dict()
    counts = ("state", "total", "done", "failed", "calls", "input_tokens", "output_tokens", "cost_usd", "max_cost")
    return {name: status[name] for name in counts}


def exported(batch):
    batch.export("export.jsonl")
    return [json.loads(line) for line in Path("export.jsonl").read_text("utf-8").splitlines()]


def results(batch):
    return [{name: row[name] for name in ("status", "output", "cost_usd")} for row in exported(batch)]
