"""A user's function, traced afresh so that no change in what it closes over goes unseen.

`jax.jit` knows a function only by its identity. A `Program` is known by what it computes, and the
arrays that it closes over become operands, which neither slow a compilation nor cause a new one.
"""

import dataclasses
import functools
import hashlib
import os
import pathlib
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

from jaxmdp.core.callbacks import CallbackKey

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_RANDOM_PREFIXES = "random_", "threefry"
_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_cache_keys: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()
_RULE_PRIMITIVES = "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"
# Their jaxprs determine their results, although they also have a function as a parameter.
_TRANSPARENT_PRIMITIVES = "jit", "reduce", "remat2"
# Rules often call their own function, so they are traced only up to second derivatives.
_MAX_RULE_DEPTH = 2
_LIBRARY_DIRECTORIES = f"{jax.__path__[0]}{os.sep}", f"{pathlib.Path(__file__).parents[1]}{os.sep}"
# In a cache key: some behavior is not described, so the identity of the function must be added.
_UNDESCRIBED = object()


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function. Equal ones compile once."""

    jaxpr: core.Jaxpr = dataclasses.field(compare=False, repr=False)
    digest: str
    """The same for the same operations in any process, given the same release of JAX."""
    results: Any = dataclasses.field(repr=False)
    """The pytree structure of what it returns."""
    cache_key: Any = dataclasses.field(repr=False)
    """What a digest cannot cover: custom rules, callbacks, and static objects such as solvers."""

    @classmethod
    def trace(
        cls, function: Callable[..., Any], *args: Any, origin: Any
    ) -> tuple["Program", list[Any], Any]:
        """The program, the arrays that it closes over, and the shapes of its results.

        `origin` identifies the user's function. It keeps that function's closure alive, so it is
        part of the cache key only if an equation cannot be described otherwise.
        """
        # A new wrapper escapes JAX's cache.
        traced, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
        # A program outlives the call in JAX's caches, so it holds only its closure's types.
        jaxpr = traced.replace(consts=[var.aval for var in traced.jaxpr.constvars]).jaxpr
        cache_key = tuple(_iterate_cache_keys(jaxpr, 0))
        if any(key is _UNDESCRIBED for key in cache_key):
            try:
                hash(origin)
            except TypeError:
                origin = object()
            cache_key += (origin,)
        program = cls(jaxpr, _hash(_operations(jaxpr)), jax.tree.structure(shapes), cache_key)
        return program, traced.consts, shapes

    def __call__(self, closure: Iterable[Array], *args: Any) -> Any:
        """The results for arguments shaped like those that were traced."""
        found = jax.core.eval_jaxpr(self.jaxpr, list(closure), *jax.tree.leaves(args))
        return self.results.unflatten(found)


def digest_arrays(arrays: Iterable[Any]) -> str:
    """A digest of the shapes, dtypes and numbers of some concrete arrays."""

    def parts() -> Iterator[Any]:
        for array in arrays:
            numbers = np.asarray(without_keys(array))
            yield f"{numbers.dtype}{numbers.shape}"
            # In pieces, so that a strided or mapped array is never copied whole.
            flags: Any = ["external_loop", "buffered", "zerosize_ok"]
            for piece in np.nditer(numbers, flags, order="C", buffersize=2**17):
                yield np.asarray(piece).tobytes()

    return _hash(parts())


def is_key(array: Any) -> bool:
    """Whether an array holds typed random keys."""
    return hasattr(array, "dtype") and jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)


def without_keys(array: Any) -> Any:
    """The array, or the integers behind typed random keys."""
    return jax.random.key_data(array) if is_key(array) else array


def operations_in(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation, at any depth."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from operations_in(inner)


def bind_equation(equation: core.JaxprEqn, inputs: Iterable[Any]) -> list[Any]:
    """Apply an equation's primitive to `inputs`, in the context in which it was traced."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def iterate_nested_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield every equation, including those of the programs in a task's static fields."""
    for equation in operations_in(jaxpr):
        yield equation
        for program in _find_programs(equation.params.get("structure")):
            yield from iterate_nested_equations(program.jaxpr)


def _find_programs(value: Any) -> Iterator[Program]:
    children: Iterable[Any] = ()
    if isinstance(value, Program):
        yield value
    elif isinstance(value, jax.tree_util.PyTreeDef):
        children = value.node_data(), *value.children()
    elif isinstance(value, tuple | list):
        children = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = (getattr(value, field.name) for field in dataclasses.fields(value))
    for child in children:
        yield from _find_programs(child)


def _iterate_cache_keys(jaxpr: core.Jaxpr, rule_depth: int) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _RULE_PRIMITIVES:
            if rule_depth < _MAX_RULE_DEPTH and not _has_library_rule(equation):
                yield from _iterate_rule_keys(equation, rule_depth + 1)
        elif "structure" in equation.params:
            yield equation.params["structure"]
        elif "callback" in equation.params:
            yield CallbackKey(equation.params["callback"])
        elif name not in _TRANSPARENT_PRIMITIVES and any(map(_is_opaque, equation.params.values())):
            yield _UNDESCRIBED
        for inner in core.jaxprs_in_params(equation.params):
            if name != "jit" or rule_depth:
                yield from _iterate_cache_keys(inner, rule_depth)
                continue
            # JAX itself caches the transforms of a jitted function.
            if inner not in _cache_keys:
                _cache_keys[inner] = tuple(_iterate_cache_keys(inner, 0))
            yield from _cache_keys[inner]


def _is_opaque(value: Any) -> bool:
    """Whether a parameter is a function or an object that `_setting` describes only by name."""
    if type(value) in (tuple, list):
        return any(map(_is_opaque, value))
    if isinstance(value, type) or str(type(value).__module__).startswith("jax"):
        return False
    return callable(value) or _ADDRESS.search(repr(value)) is not None


def _has_library_rule(equation: core.JaxprEqn) -> bool:
    """Whether the rule is from JAX or jaxmdp, and so depends on no state of the user's."""
    if equation.primitive.name != "custom_jvp_call":
        return False
    path = equation.params["jvp_jaxpr_fun"].debug_info.func_src_info.partition(" at ")[2]
    # `defjvps` wraps a user's rules in a function from custom_derivatives.py.
    return path.startswith(_LIBRARY_DIRECTORIES) and "custom_derivatives.py" not in path


def _iterate_rule_keys(equation: core.JaxprEqn, rule_depth: int) -> Iterator[Any]:
    """Describe a custom rule by tracing it. JAX would call it only when it compiles."""
    avals: list[Any] = [atom.aval for atom in equation.invars]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
    is_batching = equation.primitive.name == "custom_vmap_call"
    candidates = [
        index
        for index in range(equation.params.get("num_consts", 0), len(avals))
        if is_batching or _is_inexact(avals[index])
    ]

    def trace_rule(indices: list[int]) -> Any:
        try:
            return jax.make_jaxpr(functools.partial(_apply_rule, equation, indices))(types)
        except Exception:
            # A rule may reject these operands, or be a stub that is never used.
            return None

    rules = [trace_rule(candidates)] if candidates else []
    if len(candidates) > 1 and (is_batching or rules[0] is None):
        rules += [trace_rule([index]) for index in candidates]
    if rules and not any(rules):
        yield _UNDESCRIBED
    for rule in filter(None, rules):
        yield _hash(_operations(rule.jaxpr))
        if any(isinstance(constant, jax.core.Tracer) for constant in rule.consts):
            # A tracer has no value to compare, and is valid only in the current trace.
            with core.take_current_trace() as trace:
                reference = weakref.ref(trace)
            hash(reference)  # A weak reference can be hashed first only while it is alive.
            yield reference
        yield digest_arrays(x for x in rule.consts if not isinstance(x, jax.core.Tracer))
        yield from _iterate_cache_keys(rule.jaxpr, rule_depth)


def _apply_rule(equation: core.JaxprEqn, indices: list[int], operands: list[Array]) -> Any:
    """Batch or differentiate an equation with respect to the operands at `indices`."""

    def bind_selected(*selected: Array) -> list[Any]:
        inputs = dict(enumerate(operands)) | dict(zip(indices, selected, strict=True))
        return bind_equation(equation, inputs.values())

    selected = tuple(operands[index] for index in indices)
    if equation.primitive.name == "custom_vmap_call":
        return jax.vmap(bind_selected)(*(jax.lax.broadcast(x, (2,)) for x in selected))
    if equation.primitive.name == "custom_jvp_call":
        return jax.jvp(bind_selected, selected, selected)
    outputs, pullback = jax.vjp(bind_selected, *selected)
    cotangents = [x if _is_inexact(x) else np.zeros(x.shape, jax.float0) for x in outputs]
    return outputs, pullback(cotangents)


def _is_inexact(array: Any) -> bool:
    return jax.numpy.issubdtype(array.dtype, np.inexact)


def _hash(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(f"{part};".encode() if isinstance(part, str) else part)
    return digest.hexdigest()


def _operations(jaxpr: core.Jaxpr) -> Iterator[str]:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> str:
        if isinstance(atom, core.Literal):
            return digest_arrays([atom.val])
        if atom in numbers:
            return str(numbers[atom])
        numbers[atom] = len(numbers)
        return atom.aval.str_short()

    yield from map(name, (*jaxpr.constvars, *jaxpr.invars))
    for operation in jaxpr.eqns:
        yield operation.primitive.name
        if operation.primitive.name.startswith(_RANDOM_PREFIXES) or "structure" in operation.params:
            # The context holds jax_threefry_partitionable, which is read only during lowering.
            yield repr(operation.ctx)
        yield from (f"{key}={_setting(value)}" for key, value in sorted(operation.params.items()))
        yield from map(name, (*operation.invars, *operation.outvars))
    yield from map(name, jaxpr.outvars)


def _setting(value: Any) -> str:
    if hasattr(value, "eqns"):
        if value not in _digests:
            closure = digest_arrays(getattr(value, "consts", ()))
            _digests[value] = _hash([closure, *_operations(getattr(value, "jaxpr", value))])
        return _digests[value]
    if isinstance(value, tuple | list):
        return ",".join(map(_setting, value))
    if isinstance(value, set | frozenset):
        return ",".join(sorted(map(_setting, value)))
    if isinstance(value, np.ndarray | Array):
        return digest_arrays([value])
    if callable(value) or hasattr(value, "call_wrapped"):
        # Its text may name a file and a line, which change with any edit.
        return getattr(value, "__name__", type(value).__name__)
    return _ADDRESS.sub("", repr(value))
