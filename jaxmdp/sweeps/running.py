"""Running the chunks of a sweep that are not yet done."""

import concurrent.futures
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxmdp.sweeps.computation import Columns, Computation
from jaxmdp.sweeps.plan import Plan
from jaxmdp.sweeps.store import Store

# In an accepted, unverified store, one block of this many chunks is recomputed. A mismatch
# disproves the user's claim; agreement proves nothing.
_PROBES = 8


class Run:
    """One host's share of a sweep. `results` is None if only the store can hold them."""

    def __init__(
        self, computation: Computation, plan: Plan, store: Store | None, results: Columns | None
    ) -> None:
        self.computation, self.plan, self.store, self.results = computation, plan, store, results
        self.failures = 0
        self._lock, self._stop = threading.Lock(), threading.Event()

    def restore(self) -> set[int]:
        """Take in this host's stored chunks, and return their starts."""
        if self.store is None:
            return set()
        stored, own, done = self.store.starts(), self.plan.own_starts(), set()
        # An io_callback may have side effects, and need not repeat its results.
        if not self.store.is_verified and "io_callback" not in self.store.external_primitives:
            self._compare(self.store, stored[:: max(len(stored) // _PROBES, 1)])
        for start in stored:
            if start in own and (found := self.store.read(start)) is not None:
                self._keep(start, found)
                done.add(start)
        return done

    def finish(self, done: set[int], make_bar: Callable[[], Any]) -> None:
        """Compute the other chunks, on every thread."""
        if len(done) == len(self.plan.own_starts()):
            return
        starts = (start for start in self.plan.own_starts() if start not in done)
        # Compiling comes before the bar, whose rate it would spoil.
        run_blocks = self._run_blocks
        pool = concurrent.futures.ThreadPoolExecutor(self.plan.threads)
        try:
            with make_bar() as bar:
                work = functools.partial(self._work, run_blocks, starts, bar)
                workers = [pool.submit(work) for _ in range(self.plan.threads)]
                for worker in concurrent.futures.as_completed(workers):
                    worker.result()
        finally:
            self._stop.set()
            # Only Ctrl-C leaves the blocks in hand to end by themselves.
            pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt))

    @functools.cached_property
    def _run_blocks(self) -> Callable[[list[int]], list[Columns]]:
        return self.computation.compile(self.plan.width, self.plan.devices)

    def _work(self, run_blocks: Any, remaining: Iterator[int], bar: Any) -> None:
        plan = self.plan
        while True:
            with self._lock:
                starts = list(itertools.islice(remaining, len(plan.devices)))
            if not starts:
                return
            chunks = [self.computation.empty(plan.length(start)) for start in starts]
            for offset in range(0, plan.length(starts[0]), plan.width):
                if self._stop.is_set():
                    return
                blocks = run_blocks([start + offset for start in starts])
                count = sum(map(_put, chunks, [offset] * len(chunks), blocks))
                with self._lock:
                    bar.update(count)
            for start, chunk in zip(starts, chunks, strict=True):
                if self.store is not None:
                    self.store.write(start, chunk)
                self._keep(start, chunk)

    def _keep(self, start: int, chunk: Columns) -> None:
        if self.results is not None:
            _put(self.results, start, chunk)
        with self._lock:
            self.failures += int(chunk[-1].sum())

    def _compare(self, store: Store, starts: list[int]) -> None:
        for start in starts:
            if (stored := store.read(start)) is None:
                continue
            for old, new in zip(stored, self._run_blocks([start])[0], strict=True):
                old, new = old[: len(new)], new[: len(old)]
                rtol = np.finfo(old.dtype).eps ** 0.5 if old.dtype.kind == "f" else 0
                atol = rtol * np.abs(old[np.isfinite(old)]).max(initial=0)
                if not np.allclose(new, old, 0, atol, equal_nan=True):
                    raise store.make_stale_error(
                        f"results that fn does not repeat, in the chunk at member {start}"
                    )


def _put(whole: Columns, start: int, part: Columns) -> int:
    """Copy in as many members as there is room for, and count them."""
    count = min(len(part[0]), max(len(whole[0]) - start, 0))
    for into, found in zip(whole, part, strict=True):
        into[start : start + count] = found[:count]
    return count
