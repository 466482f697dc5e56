"""A user's function of one member, compiled for blocks of members on the local devices."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import Float

from jaxmdp.analysis.design import Design
from jaxmdp.core.failures import evaluate_with_failure_flag, find_requested_remainders
from jaxmdp.core.programs import Program, digest_arrays, iterate_nested_equations, without_keys
from jaxmdp.core.remainders import Tracked
from jaxmdp.criteria.solution import AverageSolution, Solution
from jaxmdp.engine.primitive import user_loops
from jaxmdp.sweeps.members import Members, leaf_names

# Each output of some members, and last whether each failed.
Columns = list[np.ndarray]
_WITH_STATUS = Solution, AverageSolution, Design
# Over this many members, what they share hardly counts toward the memory of each.
_SAMPLE = 4096
# JAX primitives that run code which is not in the jaxpr.
_EXTERNAL_PRIMITIVES = frozenset(
    ["buffer_callback", "custom_partitioning", "ffi_call", "io_callback", "pure_callback"]
)


class Computation:
    """The traced function, and the names and types of its outputs."""

    def __init__(self, function: Callable[[Any], Any], members: Members) -> None:
        def run(rows: list[Array]) -> tuple[Any, Array]:
            outputs = jax.tree.map(without_keys, function(members.assemble(rows)))
            return outputs, _has_failed_output(outputs)

        self.members, self.rows = members, members.one_member()
        try:
            self.program, self.closure, shapes = Program.trace(run, self.rows, origin=function)
        except jax.errors.JAXTypeError as error:
            error.add_note(
                "A sweep traces its function, as jit does, so a parameter can set neither a size "
                "nor a Python branch. Loop over sizes, with one sweep for each."
            )
            raise
        self.structure, self.types = jax.tree.structure(shapes[0]), jax.tree.leaves(shapes)
        if not jax.tree.leaves(shapes[0]):
            raise ValueError("the function of a sweep must return at least one array")
        taken = "member", "failed", *members.coordinates()
        self.names = [*leaf_names(self.structure, "output", taken), "failed"]

    def digest(self) -> str:
        """The same only for the same operations on the same fixed arrays."""
        operations = "".join(program.digest for program, _ in self._programs).encode()
        arrays = (array for _, closure in self._programs for array in closure)
        return digest_arrays([np.frombuffer(operations, np.uint8), *arrays])

    def find_external_primitives(self) -> list[str]:
        """Name the primitives whose results depend on code that `digest` cannot cover."""
        library_primitives = _find_library_primitives()
        primitives = {
            equation.primitive
            for program, _ in self._programs
            for equation in iterate_nested_equations(program.jaxpr)
            if equation.outvars
        }
        return sorted(
            primitive.name
            for primitive in primitives
            if primitive.name in _EXTERNAL_PRIMITIVES or primitive not in library_primitives
        )

    @functools.cached_property
    def _programs(self) -> list[tuple[Program, list[Any]]]:
        """Every program that determines the results, with its closure."""
        programs = [(self.program, self.closure), *user_loops(self.program)]
        equations = iterate_nested_equations(self.program.jaxpr)
        if any(equation.primitive.name == "custom_vmap_call" for equation in equations):
            # A batching rule appears only in the batched program.
            block = [jax.ShapeDtypeStruct((2, *row.shape), row.dtype) for row in self.rows]
            batched = jax.vmap(self.program, (None, 0))
            programs.append(Program.trace(batched, self.closure, block, origin=None)[:2])
        return programs

    def empty(self, count: int) -> Columns:
        """Room for the results of some members."""
        return [np.empty((count, *found.shape), found.dtype) for found in self.types]

    def result_bytes(self) -> int:
        """The size of one member's results."""
        return sum(found.size * found.dtype.itemsize for found in self.types)

    def working_bytes(self) -> int:
        """At most the memory that a member needs: all its intermediate arrays together."""
        return _working_bytes(self.program, *map(tuple, (map(_type, self.closure), self.rows)))

    def compile(self, width: int, devices: list[Any]) -> Callable[[list[int]], list[Columns]]:
        """A function that runs `width` members on each device, from a given start for each."""
        mesh = jax.sharding.Mesh(np.array(devices), ("members",))
        split, shared = (jax.NamedSharding(mesh, spec) for spec in (jax.P("members"), jax.P()))
        tracked = self._find_discount_parameters()
        types = [
            jax.ShapeDtypeStruct((len(devices) * width, *row.shape), row.dtype, sharding=split)
            for row in self.rows
        ]
        types, structure = jax.tree.flatten(_track_rows(types, tracked, lambda row: row))
        with jax.set_mesh(mesh):
            closure = jax.device_put(self.closure, shared)
            compiled = _run_blocks.lower(
                self.program, closure, jax.tree.unflatten(structure, types)
            ).compile()
        wide = jax.config.read("jax_enable_x64")

        def run(starts: list[int]) -> list[Columns]:
            blocks = [self.members.take(start, width) for start in starts]
            blocks = [jax.tree.leaves(_track_rows(x, tracked, _compute_remainder)) for x in blocks]
            blocks += blocks[-1:] * (len(devices) - len(starts))
            # This setting belongs to a thread.
            with jax.enable_x64(wide):
                rows = [
                    jax.make_array_from_single_device_arrays(
                        whole.shape, split, jax.device_put(parts, devices)
                    )
                    for whole, *parts in zip(types, *blocks, strict=True)
                ]
                outputs = compiled(closure, jax.tree.unflatten(structure, rows))
                found = list(map(np.asarray, jax.tree.leaves(outputs)))
            return [[x[i * width : (i + 1) * width] for x in found] for i in range(len(starts))]

        return run

    def _find_discount_parameters(self) -> list[int]:
        """Return the indices of the rounded parameters that a model takes as its discount."""
        if not (rounded := self.members.find_rounded_arrays()):
            return []
        rows = _track_rows(self.rows, rounded, lambda row: row)
        return find_requested_remainders(self.program.jaxpr, *self.closure, *rows)


def _track_rows(
    rows: list[Any], indices: list[int], make_remainder: Callable[[Any], Any]
) -> list[Any]:
    return [
        Tracked(row, make_remainder(row), (index,)) if index in indices else row
        for index, row in enumerate(rows)
    ]


def _compute_remainder(rows: Float[np.ndarray, "n *shape"]) -> Float[np.ndarray, "n *shape"]:
    with np.errstate(invalid="ignore", over="ignore"):
        return (rows - rows.astype(np.float32)).astype(np.float32)


@functools.partial(jax.jit, static_argnums=0)
def _run_blocks(program: Program, closure: list[Array], rows: list[Array]) -> Any:
    specs: Any = {"in_specs": (jax.P(), jax.P("members")), "out_specs": jax.P("members")}
    run_block = jax.vmap(functools.partial(_run_member, program), (None, 0))
    return jax.shard_map(run_block, check_vma=False, **specs)(closure, rows)


def _run_member(program: Program, closure: list[Array], rows: list[Array]) -> list[Array]:
    (*outputs, has_failed), flag = evaluate_with_failure_flag(program.jaxpr, *closure, *rows)
    return [*outputs, has_failed | flag]


def _has_failed_output(outputs: Any) -> Array:
    """Whether an output has a nonzero status or is NaN. One with a status may rightly hold NaN."""
    flags = []
    for node in jax.tree.leaves(outputs, lambda node: isinstance(node, _WITH_STATUS)):
        flags.append(node.status != 0 if isinstance(node, _WITH_STATUS) else jnp.isnan(node))
    return functools.reduce(jnp.logical_or, map(jnp.any, flags), jnp.array(False))


def _find_library_primitives() -> set[core.Primitive]:
    """Collect the primitives of JAX and jaxmdp, whose implementations a release identifies."""
    return {
        value
        for name, module in sys.modules.copy().items()
        if name.startswith(("jax.", "jaxmdp.")) and module is not None
        for value in vars(module).copy().values()
        if issubclass(type(value), core.Primitive)
    }


def _type(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(array), jax.typeof(array).dtype)


@functools.lru_cache(32)
def _working_bytes(program: Program, closure: tuple[Any, ...], rows: tuple[Any, ...]) -> int:
    def size(jaxpr: core.Jaxpr) -> int:
        made = [*jaxpr.invars, *(var for operation in jaxpr.eqns for var in operation.outvars)]
        arrays = [var.aval for var in made if isinstance(var.aval, jax.core.ShapedArray)]
        own = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        return own + sum(map(size, core.subjaxprs(jaxpr)))

    block = [jax.ShapeDtypeStruct((_SAMPLE, *row.shape), row.dtype) for row in rows]
    return 1 + size(jax.make_jaxpr(jax.vmap(program, (None, 0)))(closure, block).jaxpr) // _SAMPLE
