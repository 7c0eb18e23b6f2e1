"""The `status` command."""

import time
from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.live import Live

from lazybridge_worker.cli import views
from lazybridge_worker.cli.terminal import print_json
from lazybridge_worker.client.batch import count_submitted, list_batches, open_batch
from lazybridge_worker.display.progress import POLLING_SHARE, status_view

WATCH_SECONDS = 1.0
PIPED_SECONDS = 5.0


def report(name: str | None, as_json: bool, watch: bool) -> None:
    is_live = watch and not as_json and Console().is_terminal
    snapshots = _snapshots(name, watch, WATCH_SECONDS if is_live or as_json else PIPED_SECONDS)
    if is_live:
        with Live(auto_refresh=False) as live:
            for _, view in snapshots:
                live.update(view, refresh=True)
    else:
        for data, view in snapshots:
            print_json(data) if as_json else views.show(view)


def _snapshots(name: str | None, watch: bool, seconds: float) -> Iterator[tuple[object, RenderableType]]:
    """A watched batch is followed until it comes to rest, and the list until Ctrl-C."""
    while True:
        began = time.monotonic()
        if name is None:
            batches, submitted = list_batches(), count_submitted()
            data = {"batches": [batch.to_dict() for batch in batches], "submitted": submitted}
            view = views.listing(batches, submitted)
        else:
            status = open_batch(name).status()
            data, view, watch = status.to_dict(), status_view(status), watch and status.state == "active"
        pause = max(seconds, (time.monotonic() - began) / POLLING_SHARE)
        yield data, view
        if not watch:
            return
        time.sleep(pause)
