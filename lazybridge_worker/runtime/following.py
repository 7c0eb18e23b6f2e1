"""A run's planner is told of each commit as it is made, so a run that stays in one worker is never read back.

That also gives the next link of a chain, where only the planner knows its input.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.replays import Replays, RunReplay
from lazybridge_worker.runtime.writes import Commit, Following, TicketWrite
from lazybridge_worker.store import tickets

Followed = dict[str, tuple[Commit, RunReplay]]  # by ticket


def follow_kept(replays: Replays, writes: Sequence[TicketWrite[Any]]) -> Followed:
    """For the planners that are at hand. It needs no store, and so no lock. `settle` must come after."""
    commits = [write for write in writes if type(write) is Commit and write.checkpoint["parent"] is None]
    kept = [replays.awaiting(each.run_id, each.checkpoint["key"]) for each in commits]
    behind = {commit.run_id for commit, replay in zip(commits, kept, strict=True) if not replay}
    followed: Followed = {}
    for commit, replay in zip(commits, kept, strict=True):
        if replay and commit.run_id not in behind:
            _follow(commit, replay, followed)
    return followed


def follow_others(dispatch: Dispatch, commits: Sequence[Commit], followed: Followed) -> list[Commit]:
    """Read the planners for those of the other commits that cannot go on without one, and return those commits."""
    others = [each for each in commits if each.expected and each.ticket not in followed]
    behind = {each.run_id for each in others if each.batch_id in dispatch.batches}
    read = {each.run.id: each for each in dispatch.replay(behind)} if behind else {}
    for each in read.values():
        each.unsent = each.newly_due
    for commit in others:
        commit.following = None
        if replay := read.get(commit.run_id):
            _follow(commit, replay, followed)
    return others


def _follow(commit: Commit, replay: RunReplay, followed: Followed) -> None:
    """Sets the commit's `following`, if the planner asks for the link that it expects."""
    if commit.ticket != tickets.ticket_id(commit.checkpoint["key"], replay.run.generation):
        return
    followed.setdefault(commit.ticket, (commit, replay))  # of two for one call, the planner hears the first
    call = replay.follow(commit.checkpoint)
    if commit.expected:
        commit.following = None
        if call and (link := call.link.pathless()) == commit.expected:
            ticket, has_fallback = tickets.ticket_id(call.key, replay.run.generation), call.scope.setting.has_fallback
            commit.following = Following(ticket, link, call.prompt, call.seconds_left, has_fallback)


def settle(dispatch: Dispatch, followed: Followed, recorded: Mapping[str, str], to_plan: Container[int]) -> None:
    """Keep the planners whose runs stay in this worker, and none that was told of a reply that does not count."""
    misled = []
    for commit, replay in followed.values():
        following = commit.following and dispatch.changes.tickets.get(commit.following.ticket)
        if recorded.get(commit.checkpoint["key"]) != commit.checkpoint["attempt"]:
            misled.append(replay)
        elif (following and following.worker) or commit.run_id in to_plan or replay.is_long:
            dispatch.replays.keep(replay)
        else:
            dispatch.replays.discard(replay)
    for replay in misled:
        dispatch.replays.discard(replay)
