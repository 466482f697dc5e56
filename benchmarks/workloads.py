"""The models that are timed."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jaxmdp as jm
from jaxmdp import problems
from jaxmdp.problems.operations import demand_law, inventory_step
from tests import models, reference, sparse_models
from tests.sparse_models import Lists


@dataclasses.dataclass(frozen=True)
class Workload:
    """A family of models. Its data is a pair (P, R), each with one entry for each member."""

    family: Callable[..., Any]
    discount: float = 0.99
    members: int = 1
    tolerance: float = 1e-6
    too_slow: tuple[str, ...] = ()
    """Parts of the names of the peers' methods that would take minutes."""


class Dense(Workload):
    """A batch of arrays."""

    def data(self, seed: int) -> tuple[Any, Any]:
        """P[B, S, A, S] and R[B, S, A]."""
        return self.family(np.random.default_rng(seed), batch=(self.members,))

    def mdp(self, P: Any, R: Any) -> jm.MDP:
        """Our model."""
        return jm.MDP(P, R, self.discount)

    def exact(self, P: Any, R: Any) -> np.ndarray:
        """The optimal values, found a few members at a time."""
        width = max(2**22 // P[0].size, 1)
        parts = [slice(start, start + width) for start in range(0, len(P), width)]
        return np.concatenate([reference.optimal_values(P[i], R[i], self.discount) for i in parts])


class Listed(Workload):
    """One model with successor lists."""

    def data(self, seed: int) -> tuple[Any, Any]:
        """A list of one `Sparse`, and R[1, S, A]."""
        next_states, probs, rewards = self.family(np.random.default_rng(seed))
        return [jm.Sparse(next_states, probs)], rewards[None]

    def mdp(self, P: Any, R: Any) -> jm.MDP:
        """Our model."""
        return jm.MDP(P[0], R, self.discount)

    def exact(self, P: Any, R: Any) -> np.ndarray:
        """The optimal values."""
        return reference.sparse_optimal_values(as_matrix(P[0]), R[0], self.discount)[None]


class Inventory(Workload):
    """De Moor's model as a function. `family` gives the product's life."""

    def data(self, seed: int) -> tuple[Any, Any]:
        """The mean demand, and the cost of an order."""
        return np.full(1, 4.0), np.full((1, 1, 1), 3.0)

    def mdp(self, P: Any, R: Any) -> jm.MDP:
        """Our model."""
        discount = np.full(1, self.discount)
        return problems.inventory(self.family(), discount, demand_mean=P[0], order_cost=R[0, 0, 0])

    def exact(self, P: Any, R: Any) -> np.ndarray:
        """The optimal values."""
        params = demand_law(100, P[0], 0.5), [R[0, 0, 0], 5, 7, 1]
        indices = np.ogrid[: 11 ** self.family(), :11, :101]
        probs, to, paid = map(
            np.asarray, inventory_step(self.family(), "lifo", 11)(params, *indices)
        )
        lists = Lists.of(to, probs, (probs * paid).sum(-1))
        return reference.sparse_optimal_values(lists.matrix(), lists.rewards, self.discount)[None]


def as_matrix(lists: jm.Sparse) -> Any:
    """The SciPy matrix that peers take."""
    return Lists(lists.next_states, lists.probs, None).matrix()


WORKLOADS = {
    "tiny": Dense(partial(models.garnet, states=16, actions=4, successors=3), members=16_384),
    "small": Dense(partial(models.garnet, states=64, actions=8, successors=4), members=1024),
    "lakes": Dense(partial(models.slippery_grid, side=8, holes=0.15), members=1024),
    "medium": Dense(partial(models.full_rows, states=256, actions=8), members=32),
    "big": Dense(partial(models.full_rows, states=2000, actions=10)),
    "garnet": Listed(
        partial(sparse_models.garnet, states=100_000, actions=8, successors=8),
        too_slow=(" PI", "mdpsolver MPI"),
    ),
    "grid": Listed(partial(sparse_models.grid, side=200), 0.999, too_slow=(" PI", "mdpsolver MPI")),
    "queue": Listed(
        partial(sparse_models.queue, states=10_000, actions=6),
        0.9999,
        too_slow=("MPI", "mdpsolver"),
    ),
    "inventory": Inventory(lambda: 4, tolerance=1e-4),
}
# Models that nothing was tuned on, or that go worst.
OTHERS = {
    "open-grids": Dense(partial(models.slippery_grid, side=8), members=1024),
    "dense-queues": Dense(
        partial(models.queue, states=100, actions=6), 0.9999, 256, too_slow=("mdpsolver PI", "VI")
    ),
    "wide-queue": dataclasses.replace(
        WORKLOADS["queue"], family=partial(sparse_models.queue, states=10_000, actions=6, reach=3)
    ),
}
# Sizes for which only our own time and memory are measured.
LARGE = {
    f"{name}-{size}M": Listed(partial(family, states=size * 10**6, actions=4), discount)
    for name, family, discount in [
        ("garnet", partial(sparse_models.garnet, successors=3), 0.99),
        ("queue", sparse_models.queue, 0.99),
    ]
    for size in (1, 10)
} | {f"inventory-{life}": Inventory(partial(int, life), tolerance=1e-4) for life in (5, 6)}
