import json
import os
import py_compile
import re
from pathlib import Path

import pytest

from tests.support.cli import CALL_COST, calls, column, write_prompts

pytest_plugins = ["tests.support.cli"]

RUN = "run pipeline.py:single in.txt -o out.jsonl"


def test_both_vendors_give_right_outputs_in_order_for_an_exact_bill_and_a_rerun_bills_nothing(cli, standin):
    prompts = [f"question {number}" for number in range(150)]
    Path("in.csv").write_text("id,question\n" + "".join(f"{n:03},{text}\n" for n, text in enumerate(prompts)))
    line = "run pipeline.py:both in.csv --column question -o out.jsonl --concurrency 20"

    assert "450 new calls, 0 reused" in cli(line).stderr
    assert column("output") == [f"edit(write(research({prompt})))" for prompt in prompts]
    assert column("id")[:2] == ["000", "001"]
    assert sum(column("cost_usd")) == pytest.approx(450 * CALL_COST)
    assert standin.stats()["calls"] == 450
    assert standin.stats()["peak_in_flight"] <= 20
    assert not cli.left_behind()

    first = Path("out.jsonl").read_text()
    assert "0 new calls, 450 reused" in cli(line).stderr
    assert (standin.stats()["calls"], Path("out.jsonl").read_text()) == (450, first)


def test_a_trial_counts_toward_the_full_run_and_only_fresh_pays_again(cli, standin):
    write_prompts(*range(6))
    cli(f"{RUN} --limit 2")
    assert column("output") == ["write(0)", "write(1)"]

    estimate = json.loads(cli(f"{RUN} --dry-run --json").stdout)
    assert (estimate["reused"], estimate["calls"], standin.stats()["calls"]) == (2, 4, 2)
    assert len(column("output")) == 2

    assert "4 new calls, 2 reused" in cli(RUN).stderr
    assert standin.stats()["calls"] == 6
    assert "6 new calls, 0 reused" in cli(f"{RUN} --fresh").stderr
    assert standin.stats()["calls"] == 12
    assert "1 new call. Cost" in cli(f"{RUN} --fresh --limit 1").stderr


def test_a_revoked_key_and_then_a_budget_pause_the_batch_and_nothing_is_paid_twice(cli, standin):
    write_prompts(*range(40))
    line = f"{RUN} --name b --max-cost {10 * CALL_COST}"
    standin.configure(account="revoked")
    assert cli(line, 3).stderr.count("revoked") == 1
    assert set(column("status")) == {"pending"}

    standin.configure(account="good")
    assert "lazybridge-worker resume b" in cli(line, 3).stderr
    assert 0 < column("status").count("done") == standin.stats()["calls"] < 20

    cli("resume b --max-cost 1")
    assert column("output") == [f"write({number})" for number in range(40)]
    assert standin.stats()["calls"] == 40


def edit_within_the_second(path, old, new):
    """So that the size and the time still match the .pyc that another program has left."""
    before = os.stat(path)
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    Path(path).write_text(Path(path).read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edit_pays_for_what_it_changes_however_soon_it_comes(cli, standin):
    Path("code").mkdir()
    Path("code/helper.py").write_text("def mark(text):\n    return text + '!'  # one\n")
    Path("code/edited.py").write_text(
        "from helper import mark\nfrom pipeline import Agent, model\n"
        "def tidy(text):\n    return mark(text)\n"
        "chain = Agent.chain(model('first'), tidy, model('last'))\n"
    )
    write_prompts("a", "b")

    def run():
        standin.reset()
        cli("run code/edited.py:chain in.txt -o out.jsonl")
        return standin.stats()["calls"], column("output")[0]

    assert run() == (4, "last(first(a)!)")
    edit_within_the_second("code/helper.py", "# one", "# two")
    assert run() == (0, "last(first(a)!)")
    edit_within_the_second("code/helper.py", "!", "?")
    assert run() == (2, "last(first(a)?)")
    edit_within_the_second("code/edited.py", "last", "LAST")
    assert run() == (2, "LAST(first(a)?)")


def test_failed_rows_give_status_1_with_grouped_errors_and_only_they_are_retried(cli):
    write_prompts("good", "bad 1", "bad 2")
    said = cli("run pipeline.py:gated in.txt -o out.jsonl --name b", 1).stderr
    assert "2 rows failed at gate (first: row 2). ValueError: bad 1" in said
    assert column("status") == ["done", "failed", "failed"]

    Path("pipeline.py").rename("moved.py")
    status = json.loads(cli("resume b --target moved.py:gated -o other.jsonl --json", 1).stdout)
    assert (status["done"], status["failed"]) == (1, 2)
    assert column("output", "other.jsonl") == ["GOOD", None, None]
    assert sorted(calls()) == ["bad 1", "bad 1", "bad 2", "bad 2", "good"]


def test_a_function_in_a_pipe_sees_dotenv_and_what_it_prints_stays_out_of_the_results(cli):
    Path(".env").write_text("GREETING=hello\n")
    Path("noisy.py").write_text(
        "import os\nfrom lazybridge_worker import Agent\nprint('importing')\nos.system('echo shell')\n"
        "def greet(name):\n    print('greeting')\n    return os.environ['GREETING'] + ' ' + name\n"
        "watched = Agent.chain(greet, verbose=True)\n"
    )
    piped = cli("run noisy:watched - -o -", stdin="Ada\nAlan\n")
    assert [json.loads(line)["output"] for line in piped.stdout.splitlines()] == ["hello Ada", "hello Alan"]
    assert all(words in piped.stderr for words in ("importing", "shell", "greeting", "hello Alan"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run pipeline.py:single absent.csv", "absent.csv"),
        ("run absent.py:single in.txt", "no such file"),
        ("run pipeline.py in.txt", "file.py:name"),
        ("run pipeline.py:absent in.txt", "single, both, gated"),
        ("run pipeline.py:time in.txt", "is a module"),
        ("run broken.py:chain in.txt", "broken.py, line 2.*ZeroDivisionError"),
        ("run twice.py:chain in.txt", "twice.py, line 2.*'same'"),
        ("run eager.py:single in.txt --dry-run", "eager.py, line 2.*while it is imported"),
        ("run pipeline.py:both in.txt", "ANTHROPIC_API_KEY"),
        ("run pipeline.py:both in.txt --detach", "ANTHROPIC_API_KEY"),
        ("worker pipeline.py:both", "ANTHROPIC_API_KEY"),
        ("worker pipeline.py:single --queue gpu", "'gpu'"),
        ("run pipeline.py:single in.txt -o absent/out.csv", "does not exist"),
        ("run pipeline.py:single in.csv -o ./in.csv", "it is the input"),
        ("run pipeline.py:single in.txt -o - --json", "standard output"),
        ("run pipeline.py:single in.txt --concurrency 0", "concurrency is 0"),
        ("resume absent", "no batch named 'absent'"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2_before_any_call(cli, standin, monkeypatch, line, cause):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    write_prompts("a")
    Path("in.csv").write_text("prompt\na\n")
    Path("broken.py").write_text("\n1 / 0\n")
    Path("eager.py").write_text("from pipeline import *\nsingle('a')\n")
    Path("twice.py").write_text("from pipeline import *\nchain = Agent.chain(model('same'), model('same'))\n")

    refused = cli(line, 2)
    assert re.fullmatch(f"Error: .*{cause}.*\n", refused.stderr)
    assert (refused.stdout, standin.stats()["calls"], cli.left_behind()) == ("", 0, [])


def test_an_unreachable_broker_is_refused_without_showing_its_password(cli, closed_url, monkeypatch):
    monkeypatch.setenv("LAZYBRIDGE_BROKER_URL", closed_url.replace("http://", "redis://:hunter2@"))
    write_prompts("a")
    said = cli("run pipeline.py:gate in.txt", 2).stderr
    assert re.fullmatch("Error: Cannot use the broker.*\n", said)
    assert "hunter2" not in said
    assert not calls()


def test_help_imports_nothing_slow(cli):
    helped = cli.python("-X", "importtime", "-m", "lazybridge_worker", "run", "--help").ends()
    assert "--max-cost" in helped.stdout
    assert not re.search(r"(?m)\| +(celery|sqlalchemy|redis|openai|anthropic|rich|\w+\.agents)$", helped.stderr)


def test_the_demo_kills_a_run_and_shows_what_was_not_paid_for_again(cli):
    shown = cli.python(Path(__file__).parents[2] / "examples" / "demo.py").ends().stdout
    assert "STAND-IN" in shown
    assert "300 of 300 rows have their own brief" in shown
    assert int(re.search(r"(\d+) of those were not paid for again", shown)[1]) >= 560
    live, batched = map(float, re.findall(r"^\$([\d.]+) for", shown, re.MULTILINE))
    assert abs(batched - live / 2) < 0.0001
