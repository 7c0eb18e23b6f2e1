"""Reasoning is no part of an answer, whole or streamed."""

import asyncio
import random

import pytest

from lazybridge_worker import Agent
from lazybridge_worker.models import Engine, Reply, Request, Usage, answers
from lazybridge_worker.models.answers import Answers
from lazybridge_worker.testing import ScriptedModel

ANSWER = "The answer comes in several pieces."


class InPieces(Engine):
    def __init__(self, text, model="local", seed=0):
        self.text, self.model, self._chance = text, model, random.Random(seed)

    async def complete(self, request, on_text=None):
        start = 0
        while start < len(self.text):
            on_text(self.text[start : (start := start + self._chance.randint(1, 5))])
        return Reply(self.text, Usage())


def hear(asked):
    pieces = []
    return asyncio.run(asked.to(Request("x"), pieces.append)).text, pieces


@pytest.mark.parametrize("reasoning", ["", "<think>\nHm.\n</think>\n\n", " [THINK]a[/THINK]<think>b</think>"])
def test_no_reasoning_is_streamed_wherever_the_pieces_break(reasoning):
    for seed in range(30):
        text, pieces = hear(Answers(InPieces(reasoning + ANSWER, seed=seed)))
        assert (text, "".join(pieces), len(pieces) > 1) == (ANSWER, ANSWER, True)


@pytest.mark.parametrize("text", ["[1]", "<b>", "<b>Bold</b> and then some more", "  indented"])
def test_an_answer_that_only_starts_like_a_tag_is_streamed_as_it_is(text):
    assert "".join(hear(Answers(InPieces(text)))[1]) == text


def test_reasoning_with_only_a_closing_tag_is_held_back_for_a_model_known_to_send_it():
    text = f"Hm.\n</think>\n\n{ANSWER}"
    assert "".join(hear(Answers(InPieces(text, "DeepSeek-R1-Distill")))[1]) == ANSWER
    unknown = Answers(InPieces(text))
    assert hear(unknown)[0] == ANSWER
    assert "".join(hear(unknown)[1]) == ANSWER


def test_long_reasoning_is_not_read_again_for_every_piece(monkeypatch):
    read, real = [], answers.without_reasoning
    monkeypatch.setattr(answers, "without_reasoning", lambda text: read.append(len(text)) or real(text))
    text = f"<think>{'hm ' * 50_000}</think>{ANSWER}"
    assert "".join(hear(Answers(InPieces(text)))[1]) == ANSWER
    assert sum(read) < 60 * len(text)


def test_a_later_stage_is_given_only_the_answer_unless_reasoning_is_kept():
    thinker, reader = ScriptedModel("<think>Maybe.</think> Yes"), ScriptedModel(lambda request: request.prompt)
    assert Agent.chain(Agent(thinker), Agent(reader.replace(keep_reasoning=True)))("x").text() == "Yes"
    assert Agent(thinker.replace(keep_reasoning=True))("x").text() == "<think>Maybe.</think> Yes"


def test_reasoning_that_never_ends_is_a_failure():
    assert Agent(ScriptedModel("<think>Maybe"))("x").error.type == "EmptyReply"


def test_openais_commentary_is_left_out_but_sent_back_with_a_tool_call(script):
    def message(phase, text):
        return {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}

    output, events = [message("commentary", "Let me see."), message("final_answer", "Six")], []
    for index, item in enumerate(output):
        events.append({"type": "response.output_item.added", "output_index": index, "item": item})
        events.append(
            {"type": "response.output_text.delta", "output_index": index, "delta": item["content"][0]["text"]}
        )
    reply = script.stream("gpt-5.5", [*events, {"type": "response.completed", "response": {"output": output}}])
    assert (reply.text, script.pieces) == ("Six", ["Six"])
    output[1] = {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{}"}
    assert script.ask("gpt-5.5", {"output": output}).said == output


def test_claudes_words_before_a_search_are_left_out(script):
    search = [{"type": "server_tool_use", "id": "s", "input": {}}, {"type": "web_search_tool_result"}]
    events = []
    for index, block in enumerate(["I will look.", *search, "Once more.", *search, "At ", "six."]):
        start = {"type": "text", "text": ""} if isinstance(block, str) else block
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        if isinstance(block, str):
            events.append({"type": "content_block_delta", "index": index, "delta": {"text": block}})
    events += [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}]
    reply = script.stream("claude-haiku-4-5", events, Request("x", web_search=True))
    assert (reply.text, "".join(script.pieces)) == ("At six.", "At six.")


def test_think_tags_go_back_with_the_tool_call_that_they_led_to(script):
    message = {"content": "<think>Hm.</think>", "tool_calls": [{"id": "a", "function": {"name": "find"}}]}
    reply = script.stream("gemini-3.5-flash", [{"choices": [{"delta": message, "finish_reason": "tool_calls"}]}])
    assert (reply.text, script.pieces, reply.said["content"]) == ("", [], "<think>Hm.</think>")
