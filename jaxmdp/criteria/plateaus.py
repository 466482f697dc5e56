"""Sets of states on which the upper bound of an undiscounted value is constant.

A policy can stay among nearly equal values for so long that any bonus per step sums to more than
the tolerance. A zero-reward action that stays where the upper bound is constant needs no bonus.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.choice import best_actions
from jaxmdp.bellman.components import MAX_PAIRWISE_STATES, compute_group_max
from jaxmdp.core.numerics import ROUNDOFF_64, any_of, finite, magnitude, take
from jaxmdp.criteria.episodes import Episodes, Estimate
from jaxmdp.criteria.rounds import Scalar


class Plateaus(NamedTuple):
    """Clusters of nearly equal values that some zero-reward action stays in."""

    labels: Int[Array, " S"]
    """The index of the lowest state in each state's cluster."""
    members: Bool[Array, " S"]
    heights: Float[Array, " S"]
    """Each member's value minus that of its label."""
    flat_rows: Bool[Array, "S A"]
    """The zero-reward rows that stay in a plateau."""
    error: Scalar
    """The rounding error of a difference that involves `heights`."""

    @classmethod
    def create_empty(cls, episodes: Episodes) -> "Plateaus":
        """Create an instance with no members."""
        num_states = len(episodes.live)
        return cls(
            labels=jnp.arange(num_states, dtype=jnp.int32),
            members=jnp.zeros(num_states, bool),
            heights=jnp.zeros(num_states),
            flat_rows=jnp.zeros_like(episodes.free),
            error=jnp.float64(0),
        )

    @classmethod
    def from_estimate(cls, episodes: Episodes, estimate: Estimate, flatness: Scalar) -> "Plateaus":
        """Cluster the values, splitting them wherever the next one is over `flatness` higher."""
        if episodes.rounds.problem.temperature is not None:
            # A flat row adds to a soft maximum, so it cannot be left out of the check.
            return cls.create_empty(episodes)
        anchor, offset = estimate.frame.anchor, estimate.offset
        # The differences that matter are below the rounding of `anchor + offset`.
        rounded = lax.optimization_barrier(anchor + offset)
        keys = jnp.where(episodes.live, rounded, jnp.inf), (anchor - rounded) + offset
        cluster = _cluster_pairwise if len(anchor) <= MAX_PAIRWISE_STATES else _cluster_by_sorting
        labels = cluster(*keys, flatness * estimate.norm.weights)
        labels = take(labels, episodes.components.labels)

        flat_rows = episodes.free & episodes.support.find_closed_rows(labels)
        has_flat_row = any_of(flat_rows & ~episodes.internal, 1)
        members = compute_group_max(labels, has_flat_row.astype(float)) > 0
        parts = anchor - take(anchor, labels), offset - take(offset, labels)
        size = magnitude(jnp.where(members, jnp.abs(parts[0]) + jnp.abs(parts[1]), 0))
        heights = jnp.where(members, parts[0] + parts[1], 0)
        return cls(labels, members, heights, flat_rows & members[:, None], 16 * ROUNDOFF_64 * size)

    def raise_margin(self, margin: Float[Array, " S"]) -> Float[Array, " S"]:
        """Raise `margin` until the upper bound is constant on each plateau."""
        levels = compute_group_max(self.labels, margin + self.heights)
        return jnp.where(self.members, jnp.maximum(levels - self.heights, 0), margin)

    def compute_lift_rewards(
        self, episodes: Episodes, violations: Float[Array, "S A"], rewards: Float[Array, "S A"]
    ) -> Float[Array, "S A"]:
        """Compute the rewards whose values are a Newton step for the levels of all plateaus.

        Rows that leave a plateau and violate the upper bound keep their `rewards`. In each state,
        the best other row has reward 0, so the values count the visits to the violating rows.
        """
        is_free, members = self.flat_rows | episodes.internal, self.members[:, None]
        is_violated = members & ~is_free & (violations > 0)
        others = jnp.where(is_free, 0, jnp.where(members, violations, rewards))
        others = jnp.where(is_violated, -jnp.inf, others)
        return jnp.where(
            is_violated, rewards, others - finite(best_actions(others).values)[:, None]
        )


def _cluster_by_sorting(
    high: Float[Array, " S"], low: Float[Array, " S"], max_gaps: Float[Array, " S"]
) -> Int[Array, " S"]:
    """Label each `high + low` with the index of its cluster's minimum. Infinities stay apart."""
    states = jnp.arange(len(high), dtype=jnp.int32)
    high, low, order = lax.sort((high, low, states), num_keys=2)
    gaps = (high - jnp.roll(high, 1)) + (low - jnp.roll(low, 1))
    is_first = ~(jnp.abs(gaps) <= take(max_gaps, order))
    firsts = take(order, lax.cummax(jnp.where(is_first, states, 0)))
    return states.at[order].set(firsts, unique_indices=True)


def _cluster_pairwise(
    high: Float[Array, " S"], low: Float[Array, " S"], max_gaps: Float[Array, " S"]
) -> Int[Array, " S"]:
    """Compute `_cluster_by_sorting` with operations that fit in a single CPU kernel."""
    states = jnp.arange(len(high), dtype=jnp.int32)
    gaps = (high[:, None] - high[None]) + (low[:, None] - low[None])
    precedes = (gaps > 0) | ((gaps == 0) & (states[None] < states[:, None]))
    is_first = ~any_of(precedes & (gaps <= max_gaps[:, None]), 1)
    nearest = best_actions(jnp.where(precedes & is_first[None], -gaps, -jnp.inf)).policy
    return jnp.where(is_first, states, nearest)
