"""`sweep` and its result."""

import collections
import dataclasses
import math
import platform
import secrets
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Bool

from jaxmdp.core.files import PathLike
from jaxmdp.core.inputs import check_count
from jaxmdp.core.machine import free_memory
from jaxmdp.core.progress import logger, progress_bar
from jaxmdp.sweeps.computation import Columns, Computation
from jaxmdp.sweeps.members import Members
from jaxmdp.sweeps.plan import Plan
from jaxmdp.sweeps.running import Run
from jaxmdp.sweeps.store import Store, StoreReader

# The fraction of the free memory that results may occupy.
_MEMORY_FRACTION = 0.8


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The axes and columns of a sweep's results."""

    sizes: dict[str, int]
    coordinates: dict[str, tuple[str, np.ndarray]]
    names: list[str]
    """The name of each output, followed by `failed`."""
    structure: Any
    """The pytree structure of the outputs."""


class Sweep:
    """The results of a sweep, as NumPy arrays."""

    num_failed: int
    """How many members failed."""

    def __init__(
        self,
        layout: _Layout,
        results: Columns | None,
        num_failed: int,
        missing: Bool[np.ndarray, " N"] | None = None,
    ) -> None:
        self._layout, self._held, self._missing = layout, results, missing
        self._member_count = math.prod(layout.sizes.values())
        self.num_failed = num_failed

    def __repr__(self) -> str:
        counts = f"{self._member_count:,} members, {self.num_failed:,} failed"
        return f"Sweep({counts}, outputs={self._layout.names[:-1]})"

    @property
    def outputs(self) -> Any:
        """What the function returns, with a first axis of members, for a grid too."""
        return jax.tree.unflatten(self._layout.structure, self._results[:-1])

    @property
    def failed(self) -> Bool[np.ndarray, " N"]:
        """The members in which a solve or a design failed, or an output is NaN."""
        return self._results[-1]

    @property
    def missing(self) -> Bool[np.ndarray, " N"]:
        """The members that `load_sweep` did not find in the store. They also count as failed."""
        if self._missing is None:
            return np.broadcast_to(False, self._member_count)
        return self._missing

    def to_xarray(self) -> Any:
        """An `xarray.Dataset` of the outputs and `failed`, over the grid's axes or `member`."""
        import xarray

        sizes = self._layout.sizes
        variables = {
            name: (
                (*sizes, *(f"{name}_dim_{axis}" for axis in range(x.ndim - 1))),
                x.reshape(*sizes.values(), *x.shape[1:]),
            )
            for name, x in zip(self._layout.names, self._results, strict=True)
        }
        return xarray.Dataset(variables, self._layout.coordinates)

    @property
    def _results(self) -> Columns:
        if self._held is None:
            raise MemoryError("the results do not fit in memory. Read the store, which is Parquet")
        return self._held


def sweep(
    fn: Callable[[Any], Any],
    params: Any,
    *,
    store: PathLike | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    accept_unverified: bool = False,
) -> Sweep:
    """Map a function over very many members, a chunk at a time, on every core, device and host.

    A member that fails is marked, and the rest go on. Under `jax.distributed`, every process makes
    the same call and gets all the results.

    Args:
        fn: A JAX function from one member's parameters to a pytree of arrays. Build the model
            inside it.
        params: A `grid`, or a pytree of arrays whose first axis numbers the members.
        store: A folder that keeps finished chunks, so that running again does only the rest.
        chunk_size: The members in a chunk. By default it fits the memory and the devices. A store
            keeps the size that it began with.
        progress: Show a bar. By default, only on a terminal or in a notebook.
        accept_unverified: Resume a store that cannot be proved to hold this computation: one from
            another release of JAX or jaxmdp, from other random-number or precision settings, or
            of a function with a callback. You assert that `fn` still gives the stored results.

    Raises:
        ValueError: If the store is that of other parameters or of another computation, or cannot
            be verified. `load_sweep` still reads it.
        MemoryError: If the results cannot fit in memory, and there is no store.
    """
    if chunk_size is not None:
        check_count("chunk_size", chunk_size)
    # A sweep has a mesh of its own.
    with jax.set_mesh(None):
        members = params if isinstance(params, Members) else Members(params)
        return _run(Computation(fn, members), store, chunk_size, progress, accept_unverified)


def load_sweep(store: PathLike) -> Sweep:
    """Read the results in a store, without the function that computed them.

    Nothing is computed or written. `outputs` is a dictionary from column names to arrays. Members
    of an unfinished store that have no valid chunk are marked in `missing` and `failed`. Their
    outputs are NaN, -1, the largest unsigned integer or False, and unknown coordinates are NaN.

    Args:
        store: The directory that was passed to `sweep`, by this or an earlier release.

    Raises:
        FileNotFoundError: If `store` is not a sweep's store.
        ValueError: If it has an unknown format, or a chunk from another sweep.
        MemoryError: If the results cannot fit in memory.
    """
    reader = StoreReader(store)
    sizes, outputs = dict(reader.manifest["axes"]), reader.manifest["outputs"]
    names, member_count = [name for name, _, _ in outputs], math.prod(sizes.values())
    member_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for _, dtype, shape in outputs)
    if member_count * member_bytes > _MEMORY_FRACTION * free_memory():
        raise MemoryError(
            f"the results in {store} take {member_count * member_bytes / 1e9:,.1f} GB, more than "
            "is free. Read its Parquet files one at a time"
        )
    results = [_make_placeholder((member_count, *shape), dtype) for _, dtype, shape in outputs]
    missing = np.ones(member_count, bool)
    coordinates: dict[str, tuple[str, np.ndarray]] = {}
    is_unknown = {axis: np.ones(size, bool) for axis, size in sizes.items()}
    for chunk in reader.iterate_chunks():
        members = chunk.columns["member"]
        missing[members] = False
        for column, values in zip(results, chunk.get_results(), strict=True):
            column[members] = values
        indices = dict(zip(sizes, np.unravel_index(members, (*sizes.values(),)), strict=True))
        for name, values in chunk.columns.items():
            if name != "member" and name not in names:
                axis = name if name in sizes else "member"
                if name not in coordinates:
                    coordinates[name] = axis, np.zeros(sizes[axis], values.dtype)
                coordinates[name][1][indices[axis]] = values
                is_unknown[axis][indices[axis]] = False
    for name, (axis, values) in coordinates.items():
        if is_unknown[axis].any():
            coordinates[name] = axis, np.where(is_unknown[axis], np.nan, values)
    results[-1] |= missing
    if missing_count := np.count_nonzero(missing):
        logger.warning(
            f"load_sweep: {missing_count:,} of {member_count:,} members are missing from {store}; "
            "see .missing"
        )
    # An OrderedDict flattens in insertion order, which is that of the columns.
    structure = jax.tree.structure(collections.OrderedDict.fromkeys(names[:-1], 0))
    layout = _Layout(sizes, coordinates, names, structure)
    return Sweep(layout, results, int(np.count_nonzero(results[-1])), missing)


def _make_placeholder(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    fill_value = {"f": np.nan, "b": False}.get(np.dtype(dtype).kind, -1)
    return np.full(shape, np.array(fill_value).astype(dtype))


def _run(
    computation: Computation,
    store: PathLike | None,
    chunk_size: int | None,
    progress: bool | None,
    accept_unverified: bool,
) -> Sweep:
    count, needed = len(computation.members), computation.result_bytes()
    memory_bytes = _get_memory_budget()
    fits = bool(_from_all_hosts(count * needed <= _MEMORY_FRACTION * memory_bytes).all())
    if not fits and store is None:
        raise MemoryError(
            f"the results would take {count * needed / 1e9:,.1f} GB, more than is free. "
            "Return less from the function, or pass store="
        )
    plan = Plan.of(computation, store is not None, chunk_size and int(chunk_size), memory_bytes)
    kept = None
    if store is not None:
        run_id = int(_from_all_hosts(secrets.randbits(63))[0])
        kept = Store(store, computation, plan.chunk_size, run_id, accept_unverified)
        plan = dataclasses.replace(plan, chunk_size=kept.chunk_size)
        if np.ptp(_from_all_hosts(plan.chunk_size)):
            raise kept.refusal("different chunks on different hosts")
    run = Run(computation, plan, kept, computation.empty(count) if fits else None)
    done = run.restore()
    own = plan.own_starts()
    total = len(own) and (len(own) - 1) * plan.chunk_size + plan.length(own[-1])
    shown = progress if jax.process_index() == 0 else False
    run.finish(done, lambda: progress_bar(total, " members", shown, sum(map(plan.length, done))))
    if run.results is not None:
        plan.exchange(run.results)
    failures = sum(map(int, _from_all_hosts(run.failures)))
    if failures:
        logger.warning(f"sweep: {failures:,} of {count:,} members failed; see .failed")
    members = computation.members
    layout = _Layout(members.sizes, members.coordinates(), computation.names, computation.structure)
    return Sweep(layout, run.results, failures)


def _get_memory_budget() -> int:
    """Divide the free bytes among this node's processes, each of which holds all the results."""
    node_id = zlib.crc32(platform.node().encode())
    return free_memory() // int(np.count_nonzero(_from_all_hosts(node_id) == node_id))


def _from_all_hosts(number: int) -> np.ndarray:
    own = np.array([number], np.int64)
    if jax.process_count() == 1:
        return own
    return multihost_utils.process_allgather(own.view(np.int32), tiled=True).view(np.int64)
