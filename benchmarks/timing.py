"""Timing one contender, with every answer checked."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.contenders import Contender
from benchmarks.workloads import Workload
from tests import reference


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """A call's result, and the seconds until it is ready."""
    start = time.perf_counter()
    result = function(*args)
    # A list holds a peer's own objects, and walking it would count against that peer.
    if not isinstance(result, list):
        jax.block_until_ready(result)
    return result, time.perf_counter() - start


def median_seconds(function: Callable[..., Any], *args: Any) -> float:
    """The median of nine calls that follow a first one."""
    return statistics.median([timed(function, *args)[1] for _ in range(10)][1:])


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload's arrays, and their exact values."""

    workload: Workload
    P: Any
    R: Any
    exact: np.ndarray

    @classmethod
    def of(cls, workload: Workload, seed: int) -> "Case":
        """Draw the arrays, and solve them with the reference."""
        data = workload.data(seed)
        return cls(workload, *data, workload.exact(*data))


class Trial:
    """Repeated runs of a contender on the first `members` of a case, scaled up to all of them."""

    def __init__(self, contender: Contender, case: Case, members: int) -> None:
        self.contender, self.case, self.members = contender, case, members
        self.builds: list[float] = []
        self.solves: list[float] = []
        self.error = 0.0
        self.model: Any = None

    def run(self, rebuild: bool = False) -> None:
        """Time one more solve, and check its answer."""
        case, members = self.case, self.members
        if rebuild or self.model is None or self.contender.keeps_state:
            self.model = None
            arrays = case.P[:members], case.R[:members], case.workload.discount
            self.model, seconds = timed(self.contender.build, *arrays)
            self.builds.append(seconds)
        values, seconds = timed(self.contender.solve, self.model)
        self.solves.append(seconds)
        self.error = np.max([self.error, *reference.distance(values, case.exact[:members])])

    def summary(self) -> dict[str, Any]:
        """Medians in milliseconds. The first run only warms up."""
        scale = 1e3 * len(self.case.P) / self.members
        solve = scale * statistics.median(self.solves[1:])
        return {
            "name": self.contender.name,
            "members_timed": self.members,
            "solve_ms": solve,
            "from_numpy_ms": solve + scale * statistics.median(self.builds[1:]),
            "first_call_ms": 1e3 * self.solves[0] + solve * (1 - self.members / len(self.case.P)),
            "error": float(self.error),
            "accurate": bool(self.error <= self.case.workload.tolerance),
        }
