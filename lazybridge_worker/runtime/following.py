"""The next link of a chain, where only the planner knows its input. The planner is kept from one link to the next."""

from collections.abc import Mapping, Sequence

from lazybridge_worker.runtime.dispatch import Dispatch
from lazybridge_worker.runtime.replays import RunReplay
from lazybridge_worker.runtime.writes import Commit, Following
from lazybridge_worker.store import tickets

Followed = list[tuple[Commit, RunReplay]]


def follow(dispatch: Dispatch, commits: Sequence[Commit]) -> Followed:
    """Set each one's `following`, if the planner asks for the link that it expects. `settle` must come after."""
    kept = [dispatch.replays.awaiting(each.run_id, each.checkpoint["key"]) for each in commits]
    behind = {commit.run_id for commit, replay in zip(commits, kept, strict=True) if not replay}
    read, followed = {each.run.id: each for each in dispatch.replay(behind)} if behind else {}, []
    for each in read.values():
        each.unsent = each.newly_due
    for commit, at_hand in zip(commits, kept, strict=True):
        commit.following, replay = None, read.get(commit.run_id) if commit.run_id in behind else at_hand
        if not replay or commit.ticket != tickets.ticket_id(commit.checkpoint["key"], replay.run.generation):
            continue
        followed.append((commit, replay))
        if (call := replay.follow(commit.checkpoint)) and (link := call.link.pathless()) == commit.expected:
            ticket, has_fallback = tickets.ticket_id(call.key, replay.run.generation), call.scope.setting.has_fallback
            commit.following = Following(ticket, link, call.prompt, call.seconds_left, has_fallback)
    return followed


def settle(dispatch: Dispatch, followed: Followed, recorded: Mapping[str, str]) -> None:
    """Keep the planners whose runs stay in this worker, and none that was told of a reply that does not count."""
    misled = []
    for commit, replay in followed:
        following = commit.following and dispatch.changes.tickets.get(commit.following.ticket)
        if recorded.get(commit.checkpoint["key"]) != commit.checkpoint["attempt"]:
            misled.append(replay)
        elif replay.is_long or (following and following.worker):
            dispatch.replays.keep(replay)
        else:
            dispatch.replays.discard(replay)
    for replay in misled:
        dispatch.replays.discard(replay)
