"""What a sweep maps over: the rows of some arrays, or a grid that is never built."""

import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxmdp.core import inputs
from jaxmdp.core.programs import digest_arrays, is_key, without_keys

Positions = Int[np.ndarray, " n"]


class Members:
    """A pytree of host arrays, whose rows along the first axis are each member's parameters."""

    def __init__(self, params: Any) -> None:
        if inputs.is_traced(params):
            raise TypeError("a sweep runs from Python. Put jit, vmap and grad inside its function")
        # A list of numbers is one array, not many parameters.
        leaves, self._structure = jax.tree.flatten(params, _is_numbers)
        if not leaves:
            raise ValueError("there are no parameters to sweep over")
        self._key_kinds = [jax.random.key_impl(x) if is_key(x) else None for x in leaves]
        self.names = leaf_names(self._structure, "params")
        self._arrays = []
        for name, leaf in zip(self.names, leaves, strict=True):
            self._arrays.append(np.asarray(inputs.as_array(without_keys(leaf), name)))
            if not np.ndim(leaf):
                raise ValueError(
                    f"{name} has no axis to sweep over. Give each parameter as one array, with an "
                    "entry for each member, and close over what is fixed"
                )
        self.sizes = self._sizes()

    def __len__(self) -> int:
        return math.prod(self.sizes.values())

    def take(self, start: int, count: int) -> list[np.ndarray]:
        """Each array's rows for some members. The last member stands in for any beyond it."""
        if start + count <= len(self) and len(self.sizes) == 1:
            return [array[start : start + count] for array in self._arrays]
        rows = self._rows(np.arange(start, start + count).clip(max=len(self) - 1))
        return [array[own] for array, own in zip(self._arrays, rows, strict=True)]

    def find_rounded_arrays(self) -> list[int]:
        """Return the indices of the float64 arrays that JAX rounds to float32."""
        is_rounding = jax.dtypes.canonicalize_dtype(np.float64) == np.float32
        return [i for i, x in enumerate(self._arrays) if is_rounding and x.dtype == np.float64]

    def one_member(self) -> list[jax.ShapeDtypeStruct]:
        """The types of one member's rows."""
        types = [(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype)) for x in self._arrays]
        for name, array, (_, dtype) in zip(self.names, self._arrays, types, strict=True):
            if dtype.kind in "iu" and dtype != array.dtype and array.size:
                limits = np.iinfo(dtype)
                if array.min() < limits.min or array.max() > limits.max:
                    raise ValueError(f"{name} does not fit in {dtype}. Turn on jax_enable_x64")
        return [jax.ShapeDtypeStruct(*found) for found in types]

    def assemble(self, rows: list[Any]) -> Any:
        """One member's rows, as the user's function takes them."""
        leaves = [
            row if kind is None else jax.random.wrap_key_data(row, impl=kind)
            for row, kind in zip(rows, self._key_kinds, strict=True)
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def coordinates(self) -> dict[str, tuple[str, np.ndarray]]:
        """The parameters that can label a table, each with the axis that it runs along."""
        pairs = zip(self.names, self._arrays, strict=True)
        return {name: ("member", x) for name, x in pairs if x.ndim == 1 and name != "member"}

    def labels(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """The coordinates of some members, as columns."""
        members = np.arange(start, stop)
        rows = dict(
            zip(self.sizes, np.unravel_index(members, (*self.sizes.values(),)), strict=True)
        )
        columns = {name: x[rows[axis]] for name, (axis, x) in self.coordinates().items()}
        return {"member": members} | columns

    def digest(self) -> str:
        """The same only for the same members in the same order."""
        described = f"{self.sizes}{self.names}{list(map(str, self._key_kinds))}".encode()
        return digest_arrays([np.frombuffer(described, np.uint8), *self._arrays])

    def _sizes(self) -> dict[str, int]:
        lengths = dict(zip(self.names, map(len, self._arrays), strict=True))
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"params must have first axes of one length, not {lengths}. "
                "For every combination of them, use grid"
            )
        return {"member": len(self._arrays[0])}

    def _rows(self, members: Positions) -> list[Positions]:
        return [members] * len(self._arrays)


class Grid(Members):
    """Every combination of some named values. The last axis varies fastest."""

    def __init__(self, axes: dict[str, Any]) -> None:
        self._axes = list(axes)
        for name, values in axes.items():
            if name in ("member", "failed"):
                raise ValueError(f"{name!r} names a column of the results, so no axis can take it")
            if isinstance(values, list | tuple) and values and all(map(is_key, values)):
                axes = axes | {name: jax.numpy.stack(values)}
            elif not hasattr(values, "shape"):
                axes = axes | {name: inputs.as_array(values, f"axis {name}")}
        super().__init__(axes)
        if math.prod(self.sizes.values()) >= 2**63:
            raise ValueError(f"a grid of {self.sizes} has too many members to number")

    def __repr__(self) -> str:
        return f"Grid({' × '.join(f'{size:,} {name}' for name, size in self.sizes.items())})"

    def coordinates(self) -> dict[str, tuple[str, np.ndarray]]:
        """Each axis's values or, where those are arrays or keys, their positions."""
        pairs = zip(self.names, self._arrays, strict=True)
        return {name: (name, x if x.ndim == 1 else np.arange(len(x))) for name, x in pairs}

    def _sizes(self) -> dict[str, int]:
        return {name: len(self._arrays[self.names.index(name)]) for name in self._axes}

    def _rows(self, members: Positions) -> list[Positions]:
        rows = np.unravel_index(members, (*self.sizes.values(),))
        return [rows[self._axes.index(name)] for name in self.names]


def grid(**axes: Any) -> Grid:
    """The Cartesian product of some axes, for `sweep`. Only the axes are held in memory.

    The function swept gets a dictionary with one value from each axis.

    Args:
        **axes: Each is a list, a range or an array, such as numbers, vectors or random keys.
    """
    return Grid(axes)


def leaf_names(structure: Any, root: str, taken: Collection[str] = ()) -> list[str]:
    """A different name for each leaf, from its path. One without a word, or taken, gets `root`."""
    paths = jax.tree.flatten_with_path(structure.unflatten(range(structure.num_leaves)))[0]
    names: list[str] = []
    for path, _ in paths:
        name = jax.tree_util.keystr(path, simple=True, separator=".").lstrip("_").replace("._", ".")
        if not path or isinstance(path[0], jax.tree_util.SequenceKey):
            name = f"{root}.{name}".rstrip(".")
        while name in taken or name in names:
            name = f"{root}.{name}"
        names.append(name)
    return names


def _is_numbers(node: Any) -> bool:
    if type(node) is list:
        return all(isinstance(x, int | float | np.generic) or _is_numbers(x) for x in node)
    return isinstance(node, range)
