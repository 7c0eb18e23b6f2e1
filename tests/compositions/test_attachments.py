import base64
import csv
import hashlib
import io
import json
import os
import tracemalloc
from pathlib import Path

import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from pydantic import BaseModel

from lazybridge_worker import Agent, LLMEngine, Pipeline, PlanCompileError, UsageError, step
from lazybridge_worker.client.intake import Intake
from lazybridge_worker.display.traces import texts_of
from lazybridge_worker.models import Engine
from lazybridge_worker.testing import ScriptedModel, call_tool
from tests.support.media import data_url, image, pdf, seen

RED, BLUE, DOCUMENT = image("red"), image("blue"), pdf(2)


@pytest.fixture(autouse=True)
def files(isolation):
    for name, data in {"red.png": RED, "blue.png": BLUE, "doc.pdf": DOCUMENT}.items():
        Path(name).write_bytes(data)


@pytest.fixture
def model(key):
    """Under a name of its own, so that no other test's replies are reused."""
    return lambda script="ok": ScriptedModel(script, model=f"m{key}")


def outputs(batch):
    return [result.output or result.error for result in batch.results()]


@pytest.mark.parametrize(
    "attach",
    [
        "red.png",
        Path("red.png"),
        RED,
        [RED],
        data_url(RED),
        base64.b64encode(RED).decode(),
        {"bytes": RED, "path": "r"},
    ],
    ids=["text", "path", "bytes", "list", "data URL", "Base64", "struct"],
)
def test_a_file_reaches_the_first_model_however_it_is_given(run, model, attach):
    first, second = model(), model()
    chain = Agent.chain(str.upper, Agent(first, name="first"), Agent(second, name="second"))
    assert run(chain, "what?", attach=attach).ok
    assert (seen(first.requests[0]), first.requests[0].prompt, seen(second.requests[0])) == ([RED], "WHAT?", [])


def test_a_template_puts_each_file_where_it_is_named(run, model):
    first, second = model(), model()
    pipeline = Pipeline(
        step("compare", agent=Agent(first), prompt="Before {old:file} after {new:file} {note}"),
        step("check", agent=Agent(second), prompt="{compare}? {new:file}"),
    )
    assert run(pipeline, old="red.png", new=[BLUE, "doc.pdf"], note="n").ok
    pieces = first.requests[0].messages[0].pieces
    kinds = [piece if isinstance(piece, str) else piece["media_type"] for piece in pieces]
    assert kinds == ["Before ", "image/png", " after ", "image/png", "application/pdf", " n"]
    assert (seen(first.requests[0]), seen(second.requests[0])) == ([RED, BLUE, DOCUMENT], [BLUE, DOCUMENT])


def test_judges_retries_fallbacks_tool_loops_and_samples_see_the_files(run, model):
    class Total(BaseModel):
        total: int

    def look_up(name: str) -> str:
        return name

    broken, judge = (
        model(ValueError("down")),
        model(["rejected: the total is wrong", "hmm", '{"approved": true, "reason": ""}']),
    )
    writer = model([call_tool("look_up", name="x"), "not JSON", {"total": 1}, {"total": 2}])
    agent = Agent(broken, fallback=Agent(writer, tools=[look_up], output=Total, verify=Agent(judge), name="b"))
    assert run(Agent.sample(agent, 1), "total?", attach="doc.pdf").payload == [Total(total=2)]
    assert [seen(request) for each in (broken, writer, judge) for request in each.requests] == [[DOCUMENT]] * 8


def test_a_judge_round_a_pipeline_sees_the_files_of_its_templates(run, model):
    judge = model("approved")
    pipeline = Pipeline(step("read", agent=Agent(model()), prompt="Read {scan:file}"))
    assert run(Agent(pipeline, verify=Agent(judge)), scan="red.png").ok
    assert seen(judge.requests[0]) == [RED]


def test_a_function_can_attach_files_to_an_agent_that_it_calls(run, model):
    reader = Agent(model(lambda request: str(seen(request) == [BLUE])))
    assert run(Agent(lambda text: reader(text, attach=BLUE).output), "blue?").output == "True"


def test_paths_are_found_beside_the_input_and_only_an_edited_file_is_paid_for_again(model, key):
    folder, engine = Path("scans"), model(lambda request: str(len(seen(request)[0])))
    folder.mkdir()
    (folder / "a.png").write_bytes(RED)
    (folder / "rows.csv").write_text("Scan,prompt\na.png,one\ndoc.pdf,two\n")

    def go():
        return outputs(Agent(engine).batch(folder / "rows.csv", attach="scan", name=key))

    assert go() == go() == [str(len(RED)), str(len(DOCUMENT))]
    (folder / "a.png").write_bytes(wide := image(size=(500, 6)))
    assert go() == [str(len(wide)), str(len(DOCUMENT))]
    (folder / "a.png").rename(folder / "b.png")
    (folder / "rows.csv").write_text("Scan,prompt\nb.png,one\ndoc.pdf,two\n")
    assert go() == [str(len(wide)), str(len(DOCUMENT))]
    assert len(engine.requests) == 3
    Path("b.png").write_bytes(BLUE)
    with pytest.raises(UsageError, match=r"Row 1: The file 'b\.png' is both beside the input and in the working"):
        go()


def test_another_batch_reuses_a_reply_only_for_the_same_bytes(model, key):
    agent = Agent(engine := model(lambda request: "red" if seen(request) == [RED] else "other"))
    assert outputs(agent.batch([{"prompt": "q", "f": "red.png"}], attach="f", name=f"{key}1")) == ["red"]
    assert outputs(agent.batch([{"prompt": "q", "f": RED}], attach="f", name=f"{key}2")) == ["red"]
    assert len(engine.requests) == 1
    Path("red.png").write_bytes(BLUE)
    assert outputs(agent.batch([{"prompt": "q", "f": "red.png"}], attach="f", name=f"{key}3")) == ["other"]
    assert outputs(agent.batch(["q"], name=f"{key}4")) == ["other"]
    assert len(engine.requests) == 3


def test_resuming_needs_no_file_on_disk_but_a_new_file_column_needs_the_input(model, key):
    rows = [{"a": "red.png", "b": "blue.png"}]

    def pipeline(prompt):
        return Pipeline(step("read", agent=Agent(engine), prompt=prompt))

    engine = model()
    pipeline("Read {a:file}").batch(rows, name=key).wait()
    os.remove("red.png")
    assert outputs(pipeline("Read again {a:file}").resume(key)) == ["ok"]
    assert seen(engine.requests[1]) == [RED]
    with pytest.raises(UsageError, match="Run it again from its input"):
        pipeline("Read {b:file}").resume(key)


def test_a_key_belongs_to_its_files_too(model, key):
    agent = Agent(model())
    agent.submit("q", attach=RED, key=key).result(30)
    assert agent.submit("q", attach="red.png", key=key).result(30).ok
    with pytest.raises(UsageError, match="different task"):
        agent.submit("q", attach=BLUE, key=key)


def as_parquet(table):
    pyarrow.parquet.write_table(table, "rows.parquet")
    return "rows.parquet"


@pytest.mark.parametrize("held", [as_parquet, polars.from_arrow, pyarrow.Table.to_pandas, pyarrow.Table.to_pylist])
def test_binary_columns_are_attached_and_exported_as_marks(model, key, held):
    structs = [{"bytes": BLUE, "path": "b.png"}, {"bytes": None, "path": "doc.pdf"}, None]
    table = pyarrow.table({"raw": [RED] * 3, "hf": structs, "unread": [BLUE] * 3, "id": [b"\x00\x01"] * 3})
    engine = model()
    pipeline = Pipeline(step("read", agent=Agent(engine), prompt="{raw:file} and {hf:file}"))
    batch = pipeline.batch(held(table), name=key, concurrency=1)
    assert outputs(batch) == ["ok"] * 3
    assert [seen(request) for request in engine.requests] == [[RED, BLUE], [RED, DOCUMENT], [RED]]
    batch.export("out.csv")
    record = next(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert list(record)[:5] == ["raw", "hf", "unread", "id", "status"]
    assert record["raw"].startswith("<image ") and record["id"] == "AAE="
    assert json.loads(record["hf"]) == {"bytes": record["unread"], "path": "b.png"}


def test_files_alone_are_a_row_and_a_row_with_nothing_fails_unpaid(model, key):
    agent = Agent(engine := model())
    first, empty = agent.batch([{"scan": Image.new("RGB", (3, 2))}, {"scan": ""}], attach="scan", name=key).results()
    assert first.ok and empty.error.type == "EmptyPrompt"
    assert (engine.requests[0].prompt, engine.requests[0].files[0]["width"]) == ("", 3)
    labelled = pandas.DataFrame({"scan": ["red.png"], "gold": ["cat"]})
    with pytest.raises(UsageError, match="with no text, choose 'scan'"):
        agent.run_many(labelled, attach="scan")
    assert agent.run_many(labelled, attach="scan", column="scan")[0].ok and agent(attach=RED).ok
    assert [(request.prompt, seen(request)) for request in engine.requests[1:]] == [("", [RED])] * 2


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("gone.png", None, "does not exist"),
        (".", None, "is not a file"),
        ("page.png", b"<html>the secret</html>", "is not a PNG, JPEG, GIF or WebP image or a PDF"),
        (".env", b"KEY=the secret", "is not a PNG"),
        ("empty.pdf", b"", "is not a PNG"),
        ("scan.pdf", RED, "holds image/png, which is not what its name says"),
        ("cut.png", RED[:-20], "starts like a PNG, but is damaged"),
        ("cut.jpg", image(size=(300, 300), format="JPEG")[:-200], "starts like a JPEG, but is damaged"),
        ("cut.pdf", DOCUMENT[:200], "starts like a PDF, but is damaged"),
        ("locked.pdf", pdf(password="x"), "needs a password"),
        ("a\0b", None, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_a_bad_file_is_named_with_its_row_before_any_call(model, key, name, content, problem):
    if content is not None:
        Path(name).write_bytes(content)
    rows, engine = [{"prompt": "q", "f": "red.png"}, {"prompt": "q", "f": name}], model()
    with pytest.raises(UsageError) as refused:
        Agent(engine).batch(rows, attach="f", name=key)
    assert f"Row 2: The file {name!r} {problem}" in str(refused.value) and "secret" not in str(refused.value)
    assert not engine.requests


def test_a_name_with_accents_is_found_however_they_are_spelled(model):
    Path("cafe\u0301.png").write_bytes(RED)
    assert Agent(model())("q", attach="caf\u00e9.png").ok


def test_a_pipe_is_not_opened(model):
    os.mkfifo("pipe.png")
    with pytest.raises(UsageError, match="is not a file"):
        Agent(model())("q", attach="pipe.png")


@pytest.mark.parametrize("format", ["JPEG", "GIF", "WEBP"])
def test_an_image_is_sent_as_what_it_is_whatever_its_suffix(model, format):
    Path("saved.png").write_bytes(image(format=format))
    engine = model()
    assert Agent(engine)("q", attach="saved.png").ok
    assert engine.requests[0].files[0]["media_type"] == f"image/{format.lower()}"


@pytest.mark.parametrize(
    ("name", "options", "attach", "problem"),
    [
        ("claude-haiku-4-5", {}, lambda: pdf(101), "up to 100 pages"),
        ("claude-opus-5", {}, lambda: [pdf(301), pdf(300)], "up to 600 pages in a request, and this makes 601"),
        ("claude-opus-5", {}, lambda: pdf(password=""), "no encrypted PDF"),
        ("claude-opus-5", {}, lambda: image(size=(8001, 1)), "8,000 pixels a side"),
        ("claude-opus-5", {}, lambda: [image(size=(2001, n)) for n in range(1, 22)], "when there are over 20"),
        ("claude-opus-5", {}, lambda: RED + bytes(8 << 20), "an image of up to 7.5 MB"),
        ("claude-opus-5", {"provider": "bedrock"}, lambda: RED + bytes(4 << 20), "an image of up to 3.75 MB"),
        ("claude-opus-5", {}, lambda: [RED + bytes((7 << 20) + n) for n in range(4)], "up to 24 MB of files"),
        ("gpt-5", {}, lambda: RED + bytes(50 << 20), "the limit is 50 MB"),
        ("gemini-2.5-flash", {}, lambda: "https://example.com/a.pdf", "cannot be given its URL"),
    ],
)
def test_a_file_past_a_limit_of_any_model_that_would_see_it_is_refused_first(model, name, options, attach, problem):
    writer = model()
    with pytest.raises(UsageError, match=problem):
        Agent(writer, verify=Agent(LLMEngine(name, **options)))("q", attach=attach())
    assert not writer.requests


def test_a_later_model_that_would_not_see_the_file_sets_no_limit(model, standin):
    assert Agent.chain(Agent(model()), Agent("claude-haiku-4-5"))("q", attach=pdf(101)).ok


@pytest.mark.parametrize(
    "value", [RED, {"bytes": RED}, [{"url": data_url(RED)}], data_url(RED), base64.b64encode(RED).decode()], ids=type
)
def test_bytes_are_never_sent_as_text(model, key, value):
    agent = Agent(engine := model())
    pipeline = Pipeline(step("read", agent=agent, prompt="Read {scan}"))
    for go in (
        lambda: agent(value),
        lambda: pipeline.submit(scan=value),
        lambda: agent.batch([{"scan": value}], name=key),
        lambda: pipeline.run_many([{"scan": value}], column="scan"),
    ):
        with pytest.raises(UsageError, match=r"never sent as text.*--attach.*:file"):
            go()
    assert not engine.requests


def test_no_reply_can_name_a_file(run, model):
    with pytest.raises(PlanCompileError, match="never names a file"):
        Pipeline(step("pick", agent=Agent(model())), step("read", agent=Agent(model()), prompt="{pick:file}"))
    reader = model()
    inner = Pipeline(step("read", agent=Agent(reader), prompt="{scan:file} {prompt}"))
    assert run(Agent.chain(Agent(model({"*": '{"scan": "blue.png"}'})), inner), "q", scan="red.png").ok
    assert seen(reader.requests[0]) == [RED]


def test_files_that_nothing_would_send_are_refused(model):
    class Own(Engine):
        model = "own"

        async def complete(self, request, on_text=None):
            raise AssertionError

    with pytest.raises(UsageError, match="No model in 'upper' would see"):
        Agent(str.upper)("q", attach=RED)
    with pytest.raises(UsageError, match="Own takes only text"):
        Agent(Own())("q", attach=RED)


def test_a_dry_run_counts_pixels_and_pages(key):
    agent = Agent(LLMEngine("gpt-5", price=(1e6, 0)))
    tokens = [
        agent.dry_run([{"prompt": "q", "f": file}], attach="f", name=key).cost_usd
        for file in (None, image(size=(750, 400)), image(size=(3000, 3000)), DOCUMENT)
    ]
    assert [round(each - tokens[0]) for each in tokens[1:]] == [400, 1600, 4000]


def test_a_trace_lists_the_files_of_each_call(model, key):
    chain = Agent.chain(Agent(model(), name="first"), Agent(model(), name="second"))
    batch = chain.batch([{"prompt": "q", "f": ["red.png", DOCUMENT, "http://127.0.0.1/a.png"]}], attach="f", name=key)
    batch.wait()
    first, second = batch.show(1).calls
    assert texts_of(first)["files"].splitlines() == [
        f"<image {hashlib.sha256(RED).hexdigest()[:24]}> image/png, 8x6, {len(RED)} bytes",
        f"<pdf {hashlib.sha256(DOCUMENT).hexdigest()[:24]}> application/pdf, 2 pages, {len(DOCUMENT)} bytes",
        "http://127.0.0.1/a.png",
    ]
    assert second.files == []


@pytest.mark.parametrize("mode, values", [("I;16", [1000, 2000, 4000]), ("F", [0, 0.25, 0.75])])
def test_a_picture_of_over_eight_bits_keeps_its_shades(model, mode, values):
    engine, picture = model(), Image.new(mode, (3, 1))
    picture.putdata(values)
    assert Agent(engine)("q", attach=picture).ok
    assert list(Image.open(io.BytesIO(*seen(engine.requests[0]))).tobytes()) == [0, 85, 255]


def test_a_url_of_another_scheme_is_not_taken_for_a_path(model):
    with pytest.raises(UsageError, match="Give a path or an https: URL"):
        Agent(model())("q", attach="s3://bucket/red.png")


@pytest.mark.parametrize("wrap", [lambda page: page, lambda page: {"path": page}], ids=["bare", "struct"])
@pytest.mark.parametrize("pages", [["red.png", "blue.png"], ["http://127.0.0.1/é", "http://127.0.0.1/b"]], ids=str)
def test_a_map_over_the_attached_column_gives_each_item_its_own_file(model, key, pages, wrap):
    engine = model()
    each = Agent.map(Agent(engine), over="pages", concurrency_limit=1)
    each.batch([{"pages": list(map(wrap, pages))}], attach="pages", name=key).wait()
    expected = [[page if "://" in page else Path(page).read_bytes()] for page in pages]
    assert list(map(seen, engine.requests)) == expected


@pytest.mark.parametrize("photo", ["red.png", RED, {"bytes": RED, "path": "r"}], ids=["path", "bytes", "struct"])
def test_a_function_can_hand_its_rows_stored_file_to_an_agent(model, key, photo):
    engine = model()
    looker = Agent(engine)

    def look(text: str, photo):
        Path("red.png").unlink(missing_ok=True)  # as on a worker with another disk
        return looker(text, attach=photo).text()

    batch = Agent.chain(look).batch([{"prompt": "q", "photo": photo}], attach="photo", name=key)
    assert (outputs(batch), seen(engine.requests[0])) == (["ok"], [RED])


def test_a_mark_gives_no_file_but_the_calling_functions_own(run, model):
    engine = model()
    looker, other = Agent(engine), f"<image {hashlib.sha256(BLUE).hexdigest()[:24]}>"
    assert run(looker, "store it", attach=BLUE).ok
    chain = Agent.chain(lambda text: looker(text, attach=other).text(), Agent(model()))
    assert "is only a mark" in run(chain, "q", attach=RED).error.message


def test_reading_a_batch_keeps_nothing_in_memory_for_each_file(model):
    flow, count = Agent(model()).flow, 600
    rows = [{"prompt": "q", "f": RED + str(number).encode()} for number in range(count)]
    Intake(flow, rows[:1], attach="f").spool.close()  # for the imports
    tracemalloc.start()
    try:
        intake = Intake(flow, rows, attach="f")
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/lazybridge_worker/client/*")])
    finally:
        tracemalloc.stop()
    intake.spool.close()
    assert sum(trace.size for trace in kept.traces) < 150 * count  # a reference alone takes over 300 bytes
    stored = [intake.files.read(digest) for group in intake.files.in_groups() for digest in group]
    assert sorted(stored) == sorted(row["f"] for row in rows)


@pytest.mark.parametrize("field", ["{doc.scan:file}", "{docs[0]:file}"])
def test_a_file_inside_a_column_is_refused_when_the_prompt_is_built(model, field):
    with pytest.raises(PlanCompileError, match="only a whole column can be a file"):
        Pipeline(step("read", agent=Agent(model()), prompt=f"Read {field}"))
