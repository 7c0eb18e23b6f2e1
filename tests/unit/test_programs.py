from lazybridge_worker import Agent, Memory
from lazybridge_worker.agents import state


def test_programs_with_their_own_memories_do_not_share_a_queue_but_do_share_checkpoints(monkeypatch):
    mine = Agent("gpt-4o-mini", memory=Memory())
    monkeypatch.setattr(state, "THIS_PROGRAM", "another")
    theirs = Agent("gpt-4o-mini", memory=Memory())
    assert mine.flow.hash != theirs.flow.hash
    assert mine.node.signature == theirs.node.signature
