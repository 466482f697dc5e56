"""Dataclasses of arrays whose leading axes are a batch.

Each array field declares its rank in one member. Any axes before those are batch axes, and they
broadcast between fields as NumPy's do.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp.core.sharding import with_automatic_axes

Shape = tuple[int, ...]
# Up to this many numbers, a copy costs less than a call that would avoid it.
FEW = 2**12


def array(*, rank: int, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that has `rank` axes in one member."""
    return dataclasses.field(default=default, metadata={"rank": rank})


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a hashable field that is part of the compiled program."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(array, static))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class an immutable dataclass that JAX can look inside."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


@pytree
class PerState:
    """A batch of vectors over states."""

    data: jax.Array = array(rank=1)


@pytree
class PerAction:
    """A batch of tables over states and actions."""

    data: jax.Array = array(rank=2)


@pytree
class PerTransition:
    """A batch of tables over states, actions and outcomes, with what rounding left out of them."""

    value: jax.Array = array(rank=3)
    remainder: jax.Array | None = array(rank=3)


@pytree
class Staged[T]:
    """A batched pytree that may change from stage to stage, along what was its last batch axis."""

    leaves: tuple[jax.Array, ...]
    structure: Any = static()
    ranks: tuple[int, ...] = static()
    """The rank of each leaf in one stage."""
    has_stages: tuple[bool, ...] = static()

    @classmethod
    def of(cls, tree: T, varying: bool) -> "Staged[T]":
        """The tree as it is at every stage or, if `varying`, with its last batch axis as time."""
        leaves, structure = jax.tree.flatten(tree)
        has_stages = tuple(varying and batch != () for batch in leaf_batches(tree))
        return cls(tuple(leaves), structure, tuple(member_ranks(tree)), has_stages)

    @property
    def whole(self) -> T:
        """The tree that was given."""
        return self.structure.unflatten(self.leaves)

    def varies(self, part: Callable[[T], Any] = lambda tree: tree) -> bool:
        """Whether a part of the tree differs between stages."""
        parts = zip(self.leaves, self.ranks, self.has_stages, strict=True)
        flags = [staged and leaf.shape[-rank - 1] != 1 for leaf, rank, staged in parts]
        return any(jax.tree.leaves(part(self.structure.unflatten(flags))))

    def at(self, stage: jax.Array | int) -> T:
        """One stage of one member."""
        return member(self.whole, [stage])

    def as_batch(self) -> T:
        """A copy of the tree, with the stages as the last batch axis of every leaf."""
        parts = zip(self.leaves, self.ranks, self.has_stages, strict=True)
        return self.structure.unflatten(
            [leaf if staged else jnp.expand_dims(leaf, -rank - 1) for leaf, rank, staged in parts]
        )


def member_ranks(tree: Any, rank: int = 0) -> list[int]:
    """The rank that each leaf has in one member, in JAX's order of leaves."""
    if tree is None:
        return []
    if isinstance(tree, Staged):
        return [sum(pair) for pair in zip(tree.ranks, tree.has_stages, strict=True)]
    if isinstance(tree, tuple):
        return [found for item in tree for found in member_ranks(item, rank)]
    if not dataclasses.is_dataclass(tree):
        return [rank]
    return [
        found
        for field in dataclasses.fields(tree)
        if not field.metadata.get("static")
        for found in member_ranks(getattr(tree, field.name), field.metadata.get("rank", 0))
    ]


def leaf_batches(tree: Any) -> list[Shape]:
    """The batch axes of each leaf."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, _ranks_in(structure), strict=True)
    return [leaf.shape[: leaf.ndim - rank] for leaf, rank in pairs]


@functools.lru_cache(256)
def _ranks_in(structure: Any) -> list[int]:
    return member_ranks(structure.unflatten([0] * structure.num_leaves))


def batch_shape(tree: Any) -> Shape:
    """The batch axes of all leaves, broadcast together."""
    shapes = set(leaf_batches(tree))
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def member[T](tree: T, index: Sequence[Any]) -> T:
    """One member of a batch, given one position per batch axis."""
    leaves, structure = jax.tree.flatten(tree)
    picked = []
    for leaf, batch in zip(leaves, leaf_batches(tree), strict=True):
        for size, position in zip(batch, index[len(index) - len(batch) :], strict=True):
            if size == 1:
                leaf = jnp.squeeze(leaf, 0)
            else:
                leaf = jax.lax.dynamic_index_in_dim(
                    leaf, position, keepdims=False, allow_negative_indices=False
                )
        picked.append(leaf)
    return jax.tree.unflatten(structure, picked)


def with_one_batch_axis[T](tree: T) -> T:
    """The tree with its batch axes merged, unless that would copy what some members share."""
    leaves, structure = jax.tree.flatten(tree)
    batches, count = leaf_batches(tree), math.prod(batch_shape(tree))
    if max(map(len, batches)) < 2 or any(math.prod(b) not in (1, count) for b in batches):
        return tree
    pairs = zip(leaves, batches, strict=True)
    merged = [leaf.reshape(math.prod(own), *leaf.shape[len(own) :]) for leaf, own in pairs]
    return jax.tree.unflatten(structure, merged)


def vectorize[T](function: Callable[..., T], *args: Any) -> T:
    """Apply a function written for one member to a batch, without copying shared leaves."""
    return with_automatic_axes(functools.partial(_vectorize, function), *args)


def _vectorize[T](function: Callable[..., T], *args: Any) -> T:
    leaves, structure = jax.tree.flatten(args)
    batches, shape = leaf_batches(args), batch_shape(args)

    def mapped(*leaves: jax.Array) -> T:
        return function(*jax.tree.unflatten(structure, leaves))

    for axis in range(-1, -len(shape) - 1, -1):
        axes = [0 if len(batch) >= -axis and batch[axis] != 1 else None for batch in batches]
        mapped = jax.vmap(mapped, in_axes=tuple(axes), axis_size=shape[axis])
    unit_axes = [[axis for axis, size in enumerate(batch) if size == 1] for batch in batches]
    return mapped(*map(jnp.squeeze, leaves, unit_axes))


@functools.partial(jax.jit, static_argnums=0)
def map_members[T](function: Callable[..., T], *args: Any) -> T:
    """`vectorize`, compiled. The function must be hashable."""
    return vectorize(function, *args)


def call_without_copies[T](function: Callable[..., T], *args: Any) -> T:
    """Call a hashable function under `jit`, which alone would copy a large argument it returns."""
    given = jax.tree.leaves(args)
    return jax.tree.map(
        lambda leaf: given[leaf.position] if isinstance(leaf, _Argument) else leaf,
        _call_and_refer(function, args),
        is_leaf=lambda node: isinstance(node, _Argument),
    )


@pytree
class _Argument:
    position: int = static()


@functools.partial(jax.jit, static_argnums=0)
def _call_and_refer(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    given = {id(x): _Argument(i) for i, x in enumerate(jax.tree.leaves(args)) if x.size > FEW}
    return jax.tree.map(lambda leaf: given.get(id(leaf), leaf), function(*args))
