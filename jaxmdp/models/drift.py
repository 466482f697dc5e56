"""Σ p (v' - v), to an accuracy that does not depend on the length of a row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmdp.core.numerics import row_sums
from jaxmdp.models.distributions import RowSums

# Integers below 2**53 add exactly in float64, in any order.
_GRID = 2.0**50


class Drift(NamedTuple):
    """Sums over next states, in float64, each within 8 roundings however long the row."""

    mean: Float[Array, "S A"]
    """Σ p (v' - v). Its rounding is relative to `spread`."""
    spread: Float[Array, "S A"]
    """Σ p |v' - v|."""
    leak: Float[Array, "S A"]
    """1 - Σ p."""


class DriftSums(NamedTuple):
    """Sums on a fixed-point grid, whose whole parts are exact."""

    whole: Array
    part: Array
    spread: Array
    whole_mass: Array
    part_mass: Array

    @classmethod
    def of(
        cls,
        probs: Float[Array, "*rows n"],
        rises: Float[Array, "*rows n"],
        unit: Array,
        sums: RowSums = row_sums,
    ) -> "DriftSums":
        """The sums over each row, where `rises` holds v' - v."""
        terms = probs * (rises * (1 / unit))
        return cls(*sums(*_split(terms), jnp.abs(terms), *_split(probs * _GRID)))

    def drift(self, unit: Array, leak: Float[Array, "*rows"]) -> Drift:
        """The drift of whole rows. Those with a `leak` of 0 count as rescaled to sum to 1."""
        missing = ((_GRID - self.whole_mass) - self.part_mass) / _GRID
        scale = unit / jnp.where(leak == 0, 1 - missing, 1)
        mean = (self.whole + self.part) * scale
        return Drift(mean, self.spread * scale, jnp.where(leak == 0, 0, missing))


def grid_unit(values: Float[Array, " S"]) -> Float[Array, ""]:
    """The step of a grid that spans every difference between these values."""
    return jnp.maximum(jnp.ptp(values) / _GRID, jnp.finfo(jnp.float64).tiny)


def _split(x: Array) -> tuple[Array, Array]:
    whole = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return whole, x - whole
