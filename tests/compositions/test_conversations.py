import json
from pathlib import Path

import pandas
import pytest
from pydantic import ConfigDict, TypeAdapter

from lazybridge_worker import Agent, ContentGuard, GuardAction, LLMEngine, Pipeline, UsageError, keep, step
from lazybridge_worker.testing import ScriptedModel
from tests.support.media import data_url, image, pdf, seen, sent
from tests.unit.test_models_engine import PARAMETERS, read_through

RED, BLUE = image("red"), image("blue")
TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Tides?")]
OPENAI = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS]
GOLD = {"role": "assistant", "content": "The moon."}


@pytest.fixture
def model(key):
    return lambda script="ok": ScriptedModel(script, model=f"m{key}", system="Own.")


def turns(request):
    return [(message.role, message.text) for message in request.messages]


def write_lines(*rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "rows.jsonl"


@pytest.mark.parametrize("messages", [OPENAI, SHAREGPT, [*OPENAI, GOLD]], ids=["OpenAI", "ShareGPT", "answered"])
def test_a_list_of_messages_is_sent_as_a_conversation_up_to_its_last_question(run, model, messages):
    engine = model()
    assert run(Agent(engine), messages).ok
    [request] = engine.requests
    assert (request.system, request.prompt, turns(request)) == ("Own.\n\nBe brief.", "Tides?", TURNS[1:])


@pytest.mark.parametrize("column", ["messages", "conversations"])
@pytest.mark.parametrize("saved", ["jsonl", "parquet", "csv of JSON", "csv from pandas"])
def test_a_messages_column_is_found_and_kept_in_the_results(model, key, column, saved):
    frame = pandas.DataFrame({"id": [7], column: [json.dumps(OPENAI) if saved == "csv of JSON" else OPENAI]})
    path = f"rows.{saved.split()[0]}"
    if saved == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_parquet(path) if saved == "parquet" else frame.to_csv(path, index=False)
    [kept] = Agent(engine := model()).batch(path, name=key).to_pandas()[column]
    assert turns(engine.requests[0]) == TURNS[1:]
    assert (json.loads(kept) if isinstance(kept, str) else list(kept)) == OPENAI


def test_only_the_rows_own_conversation_as_a_whole_prompt_is_sent_as_one(run, model):
    rater, answerer, reader = model(), model(json.dumps(OPENAI)), model()
    pipeline = Pipeline(
        step("rate", agent=Agent(rater), prompt="Rate {messages}"),
        step("answer", agent=Agent(answerer), prompt="{messages}"),
        step("read", agent=Agent(reader)),
    )
    assert run(pipeline, messages=OPENAI).ok
    assert (rater.requests[0].prompt, turns(rater.requests[0])) == (f"Rate {json.dumps(OPENAI)}", [])
    assert turns(answerer.requests[0]) == TURNS[1:]
    assert (reader.requests[0].prompt, turns(reader.requests[0])) == (json.dumps(OPENAI), [])


def test_guards_and_functions_see_every_turn_and_may_change_them(run, model):
    guard = ContentGuard(lambda text: GuardAction.modify(text.replace("Hi", "***")))
    chain = Agent.chain(
        keep(lambda text: True), lambda text: json.loads(text)[1:], Agent(engine := model(), guard=guard)
    )
    assert run(chain, OPENAI).ok
    assert (engine.requests[0].system, turns(engine.requests[0])) == ("Own.", [("user", "***"), *TURNS[2:]])


def test_a_judge_sees_the_images_and_not_the_reference_answer(run, model):
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(RED)}},
        {"type": "image_url", "image_url": {"url": "https://example.com/b.png"}},
    ]
    writer, judge = model(), model("approved")
    assert run(Agent(writer, verify=Agent(judge)), [{"role": "user", "content": parts}, *OPENAI[2:], GOLD]).ok
    assert seen(writer.requests[0]) == [RED, "https://example.com/b.png"] == seen(judge.requests[0])[::-1]
    assert "Tides?" in judge.requests[0].prompt and "moon" not in judge.requests[0].prompt


def test_image_parts_leave_the_row_and_attached_files_fill_its_placeholders(model, key):
    source = {"type": "base64", "media_type": "image/png", "data": data_url(RED).partition(",")[2]}
    rows = [
        {"messages": [{"role": "user", "content": [{"type": "image", "source": source}]}], "images": []},
        {"messages": [{"role": "user", "content": [{"type": "image"}]}, *OPENAI[2:]], "images": [BLUE]},
        {"messages": [{"from": "human", "value": "<image>\nWhat?"}, *SHAREGPT[2:]], "images": [RED, BLUE]},
    ]
    batch = Agent(engine := model()).batch(rows, attach="images", name=key, concurrency=1)
    assert batch.wait().done == 3 and source["data"] not in str(list(batch.records()))
    assert [seen(request) for request in engine.requests] == [[RED], [BLUE], [RED, BLUE]]
    assert [len(message.pieces) for message in engine.requests[2].messages] == [2, 1, 2]


def with_part(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([*OPENAI, {"role": "narrator", "content": "x"}], "Message 5 has the role 'narrator'"),
        ([*OPENAI, {"role": "user", "content": 7}], "Message 5 is in neither"),
        ([*OPENAI, {"role": "tool", "tool_call_id": "a", "content": "x"}], "which no earlier message made"),
        (with_part({"type": "video", "video": "a.mp4"}), "part of type 'video'"),
        (with_part({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "holds audio"),
        (with_part({"type": "image_url", "image_url": {"url": "red.png"}}), "is not read from a message"),
        (with_part({"type": "image_url", "image_url": {"url": data_url(b"text")}}), "is not a PNG"),
        (with_part({"type": "text", "text": data_url(RED)}), "never sent as text"),
        (with_part({"type": "file", "file": {"file_id": "file-1"}}), "part with no file"),
        (json.dumps(OPENAI)[:-9], "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_faulty_conversation_is_named_with_its_row_before_any_call(model, key, messages, problem):
    Path("red.png").write_bytes(RED)
    with pytest.raises(UsageError, match=f"Row 2: .*{problem}"):
        Agent(engine := model()).batch([{"messages": OPENAI}, {"messages": messages}], name=key)
    assert not engine.requests


def test_a_conversation_with_no_question_fails_its_row_unpaid(model, key):
    rows = [{"messages": messages} for messages in ([], [GOLD], OPENAI)]
    results = Agent(engine := model()).batch(rows, name=key).results()
    assert [result.error and result.error.type for result in results] == ["EmptyPrompt", "EmptyPrompt", None]
    assert len(engine.requests) == 1


def chat_line(**fields):
    body = {"model": "gpt-5-mini", "messages": OPENAI, **fields}
    return {"custom_id": "a-1", "method": "POST", "url": "/v1/chat/completions", "body": body}


PICTURE = {"type": "base64", "media_type": "image/png", "data": data_url(RED).partition(",")[2]}
LINES = {
    "chat": chat_line(
        messages=with_part({"type": "image_url", "image_url": {"url": data_url(RED), "detail": "low"}}),
        max_tokens=9,
        temperature=0,
        response_format={"type": "json_object"},
    ),
    "responses": {
        "custom_id": "a-1",
        "url": "/v1/responses",
        "body": {
            "model": "gpt-5-mini",
            "instructions": "Be brief.",
            "input": with_part({"type": "input_image", "image_url": data_url(RED)}),
            "max_output_tokens": 20,
            "temperature": 0,
            "store": True,
        },
    },
    "messages": {
        "custom_id": "a-1",
        "params": {
            "model": "claude-haiku-4-5",
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            "messages": [*with_part({"type": "image", "source": PICTURE}), {"role": "assistant", "content": "{"}],
            "max_tokens": 9,
            "temperature": 0,
            "top_k": 3,
        },
    },
}


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_a_providers_batch_file_is_sent_as_it_stands(standin, key, line):
    request = line.get("body") or line["params"]
    agent = Agent(LLMEngine(request["model"], temperature=1, max_tokens=5000))
    batch = agent.batch(write_lines(line), name=key, fresh=True)
    assert batch.wait().done == 1
    assert standin.requests() == [request] and sent(request) == [RED]
    [record] = batch.records()
    assert record["custom_id"] == "a-1" and PICTURE["data"] not in str(record)


def test_a_requests_own_tools_are_answered_with_the_calls(standin, key):
    tool = {"name": "find", "parameters": {"type": "object", "properties": {"query": {"type": "string"}}}}
    line = chat_line(
        messages=[{"role": "user", "content": "q[[tools:1]]"}], tools=[{"type": "function", "function": tool}]
    )
    [result] = Agent("gpt-5-mini").batch(write_lines(line), name=key, fresh=True).results()
    assert json.loads(result.output) == [{"name": "find", "arguments": {"query": "q"}}]


def test_a_fallback_or_the_messages_alone_may_go_to_another_model(standin, key):
    path, failing = write_lines(chat_line(seed=3)), ScriptedModel(ValueError("down"))
    assert Agent(failing, fallback=Agent("gpt-5")).batch(path, name=key, fresh=True).wait().done == 1
    assert Agent("claude-haiku-4-5").batch(path, column="body.messages", fresh=True).wait().done == 1
    first, second = standin.requests()
    assert (first["model"], first["seed"], second["messages"]) == ("gpt-5", 3, OPENAI[1:])


@pytest.mark.parametrize(
    ("model", "line", "problem"),
    [
        ("gpt-5", chat_line(), "for the model 'gpt-5-mini', but the agent's is 'gpt-5'.*--column body.messages"),
        ("claude-haiku-4-5", chat_line(model="claude-haiku-4-5"), "written for chat completions"),
        ("gpt-5-mini", chat_line(n=3), "Agent.sample"),
        ("gpt-5-mini", chat_line(logprobs=True), "sets 'logprobs'"),
        ("gpt-5-mini", chat_line(messages=[]), "has no 'messages'"),
        ("gpt-5-mini", chat_line() | {"url": "/v1/embeddings"}, "is for '/v1/embeddings'"),
    ],
)
def test_nothing_in_a_request_is_silently_ignored(key, model, line, problem):
    with pytest.raises(UsageError, match=f"Row 1: .*{problem}"):
        Agent(model).batch(write_lines(line), name=key)


def test_files_and_conversations_fit_the_sdks_own_parameter_types(standin, monkeypatch):
    monkeypatch.setenv("GEMINI_BASE_URL", standin.url)
    gemini = LLMEngine("gemini-2.5-flash", api_key="g")
    for engine in LLMEngine("claude-haiku-4-5"), LLMEngine("gpt-5"), LLMEngine("gpt-5", seed=1), gemini:
        standin.reset()
        check_bodies_of(engine, standin)


def check_bodies_of(engine, provider):
    api = engine.identity()["dialect"]
    adapter = TypeAdapter(list[PARAMETERS[api]], config=ConfigDict(extra="forbid"))
    picture, document, url = image(), pdf(), "https://example.com/a.png"
    calls = [{"id": id, "type": "function", "function": {"name": "find", "arguments": '{"query": "q"}'}} for id in "ab"]
    parts = [
        {"type": "text", "text": "These?"},
        {"type": "image_url", "image_url": {"url": data_url(picture), "detail": "low"}},
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": data_url(document, "application/pdf")}},
    ]
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": f"found {id}"} for id in "ab"),
    ]
    answer = Agent(engine)(messages)
    assert (answer.error, answer.output) == (None, "S(These?)")
    pdf_urls = [] if api == "chat" else ["https://example.com/b.pdf"]
    assert Agent(engine)("These?", attach=[picture, document, url, *pdf_urls]).output == "(These?)"
    bodies = provider.requests()
    assert read_through(adapter.validate_python(bodies)) == bodies
    assert all(sent(body) == [picture, document] and url in str(body) for body in bodies)
    assert all(each in str(bodies[1]) for each in pdf_urls)


def test_a_judge_sees_the_whole_of_a_conversation_that_was_quoted_whole(run, model):
    rater, judge = Pipeline(step("rate", agent=Agent(model()), prompt="Rate {messages}")), model("approved")
    assert run(Agent(rater, verify=Agent(judge)), [*OPENAI, GOLD]).ok
    assert "moon" in judge.requests[0].prompt


def test_a_map_over_messages_gives_each_only_its_own_images(run, model):
    engine = model()
    messages = [*with_part({"type": "image_url", "image_url": {"url": data_url(RED)}}), GOLD]
    assert run(Agent.map(Agent(engine), concurrency_limit=1), messages).ok
    assert [seen(request) for request in engine.requests] == [[RED], []]


@pytest.mark.parametrize("url", [data_url(RED), "https://example.com/a.png"], ids=["bytes", "URL"])
def test_an_image_that_a_function_or_a_guard_takes_out_is_not_sent(run, model, url):
    def last_message(text):
        return json.dumps(json.loads(text)[-1:])

    engine, guard = model(), ContentGuard(lambda text: GuardAction.modify(last_message(text)))
    messages = [*with_part({"type": "image_url", "image_url": {"url": url}}), *OPENAI[2:]]
    assert Agent.chain(last_message, Agent(engine))(messages).ok and run(Agent(engine, guard=guard), messages).ok
    assert [(turns(request), request.files) for request in engine.requests] == [(TURNS[3:], [])] * 2


def test_a_function_that_passes_its_conversation_to_an_agent_sends_its_images_and_not_its_answer(run, model):
    engine = model()
    helper = Agent(engine)
    parts = [{"type": "image_url", "image_url": {"url": data_url(RED)}}, {"type": "text", "text": "What?"}]

    def ask(text: str) -> str:
        return helper(text).text() + helper(f"Rate this: {text}").text()

    assert run(Agent.chain(ask), [{"role": "user", "content": parts}, GOLD]).ok
    asked, rated = engine.requests
    assert (turns(asked), seen(asked), seen(rated)) == ([("user", "What?")], [RED], [RED])


def test_an_image_tag_with_no_file_is_refused_unless_it_is_markup(model, key):
    agent = Agent(model())
    with pytest.raises(UsageError, match="Row 1: A message has an <image> tag"):
        agent.batch([{"image": "a.png", "conversations": [{"from": "human", "value": "<image>\nWhat?"}]}], name=key)
    assert agent([{"from": "human", "value": "What is <image> in SVG?"}]).ok
    assert agent([{"from": "human", "value": "<image>\n<url>a</url></image>"}]).ok
