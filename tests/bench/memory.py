import threading
from contextlib import suppress

import psutil


class PeakMemory:
    """Samples resident memory, in MB, of some processes and their children."""

    def __init__(self, *pids):
        self.total = self.largest = self.redis = 0
        self._roots, self._over = list(map(psutil.Process, pids)), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()
        self._sample()

    def _watch(self):
        while not self._over.wait(0.5):
            self._sample()

    def _sample(self):
        sizes = {}
        for root in self._roots:
            with suppress(psutil.Error):
                for process in [root, *root.children(recursive=True)]:
                    sizes[process.pid, process.name()] = process.memory_info().rss / 2**20
        self.total = max(self.total, sum(sizes.values()))
        self.largest = max([self.largest, *sizes.values()])
        self.redis = max([self.redis, *(size for (_, name), size in sizes.items() if name.startswith("redis"))])
