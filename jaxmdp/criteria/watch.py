"""Following an eager solve from Python while it runs: Ctrl-C, and a progress bar."""

import concurrent.futures
import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from tqdm.auto import tqdm

from jaxmdp.core.inputs import aligned_empty
from jaxmdp.core.machine import bind_default_device
from jaxmdp.core.numerics import take, when
from jaxmdp.core.pytrees import array, pytree

# The bar is updated about once for this many transitions read.
_REPORT_WORK = 2**21
_FLAG_LENGTH = 16


@pytree
class Watch:
    """The compiled loop's link to Python."""

    stop: Any = array(rank=1)
    """Integer flags. On a CPU they share memory with the host, which can so end the loop."""
    bar: Any = array(rank=0)
    """The number of a progress bar, or None."""

    def is_set(self, turn: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether Python has asked the loop to stop."""
        # A varying position keeps the compiler from reading the flag only once.
        return take(jnp.asarray(self.stop), turn % _FLAG_LENGTH) != 0

    def interrupted(
        self, steps: Int[Array, ""], bound: Float[Array, ""], tol: Float[Array, ""], size: int
    ) -> Bool[Array, ""]:
        """Report on a member with `size` transitions, and learn whether to stop."""
        stop = self.is_set(steps)
        if self.bar is None:
            return stop

        def report(_: Array) -> Array:
            numbers = self.bar, steps, jnp.log10(bound), jnp.log10(tol)
            sent = (number.astype(jnp.float32) for number in numbers)
            answer = jax.ShapeDtypeStruct((), bool)
            return jax.pure_callback(_report, answer, *sent, vmap_method="broadcast_all")

        due = (steps % max(_REPORT_WORK // size, 1) == 0) | (bound <= tol)
        return when(due, report, stop)


class _Bar:
    """Shows how many of the digits between the worst bound and the tolerance are done."""

    def __init__(self) -> None:
        self.worst = -math.inf
        self.display = tqdm(
            total=100, bar_format="{percentage:3.0f}%|{bar}| {elapsed} {desc}", miniters=0
        )

    def show(self, steps: int, log_bound: float, log_tol: float) -> None:
        self.worst = max(self.worst, log_bound)
        left = max(log_bound - log_tol, 0) / max(self.worst - log_tol, 1e-9)
        self.display.set_description_str(f"step {steps:,}, bound {10**log_bound:.1e}", False)
        self.display.update(int(100 * (1 - left)) - self.display.n)


_bars: dict[int, _Bar] = {}
_numbers = itertools.cycle(range(2**20))


def _report(*sent: np.ndarray) -> np.ndarray:
    """Update a bar with the member furthest behind. The answer is whether the bar has closed."""
    numbers, steps, log_bounds, log_tols = map(np.ravel, sent)
    bar, last = _bars.get(int(numbers[0])), log_bounds.argmax()
    if bar is not None and np.isfinite([log_bounds[last], log_tols[last]]).all():
        bar.show(int(steps[last]), float(log_bounds[last]), float(log_tols[last]))
    return np.full(np.shape(sent[0]), bar is None)


def run_watched[T](run: Callable[[Watch], T], progress: bool, may_be_long: bool) -> T:
    """The finished result of `run(watch)`. If Ctrl-C ends the wait, the loops end too."""
    flag, number = aligned_empty((_FLAG_LENGTH,), np.int32), next(_numbers)
    flag[:] = 0
    watch = Watch(flag, np.array(number, np.int32) if progress else None)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(flag.fill, 1)
        if progress:
            _bars[number] = _Bar()
            cleanup.callback(lambda: _bars.pop(number).display.close())
        if not (progress or may_be_long):
            return jax.block_until_ready(run(watch))
        # A tiny program, or one with callbacks, holds the thread that starts it, deaf to signals.
        pool = concurrent.futures.ThreadPoolExecutor(1)
        cleanup.callback(pool.shutdown, wait=False)
        return jax.block_until_ready(pool.submit(bind_default_device(run), watch).result())
