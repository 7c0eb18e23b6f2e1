"""Twenty rows through two stages on a real model, under `transformers serve`: make real-model."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.servers import free_port
from tests.support.waiting import wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPELINE = f"""
import os
from lazybridge_worker import Agent, LLMEngine

def stage(name, system):
    engine = LLMEngine({MODEL!r}, system=system, base_url=os.environ["SERVER"], max_tokens=40, allow_truncated=True)
    return Agent(engine, name=name)

chain = Agent.chain(stage("answer", "Answer in one sentence."), stage("shorten", "Say this in fewer words."))
"""
COUNTRIES = "France Japan Italy Spain Egypt Canada Kenya Peru India Norway"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run_batch(folder, port):
    prompts = [
        f"What is the {thing} of {country}?" for country in COUNTRIES.split() for thing in ("capital", "currency")
    ]
    (folder / "pipeline.py").write_text(PIPELINE)
    (folder / "in.txt").write_text("\n".join(prompts))
    command = [sys.executable, "-m", "lazybridge_worker", "run", "pipeline.py:chain", "in.txt", "-o", "out.jsonl"]
    env = {**os.environ, "SERVER": f"http://127.0.0.1:{port}/v1"}
    subprocess.run([*command, "--concurrency=2"], cwd=folder, env=env, check=True)
    records = [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]
    for record in records:
        print(record["prompt"], "→", ascii(record["answer.output"]), "→", ascii(record["output"]))
    assert [record["prompt"] for record in records] == prompts
    assert all(record["status"] == "done" and record["output_tokens"] for record in records)
    assert "Paris" in records[0]["answer.output"]


def main(transformers):
    port = free_port()
    with subprocess.Popen(
        [transformers, "serve", MODEL, "--host=127.0.0.1", f"--port={port}", "--device=cpu"]
    ) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_listening(port), seconds=600)
            assert server.poll() is None, "the server did not start"
            with tempfile.TemporaryDirectory() as folder:
                run_batch(Path(folder), port)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1])
