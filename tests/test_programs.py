"""The cache key of a traced function: equal exactly when the compiled program can be reused."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxmdp as jm
from jaxmdp.core.programs import Program


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scale_cotangent(scale, x):
    return x


scale_cotangent.defvjp(lambda scale, x: (x, None), lambda scale, _, cotangent: (scale * cotangent,))


def scale_tangent(scale, x):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, *_: (np.full(3, scale) * tangent).sum())
    return identity(x)


def scale_second_derivative(scale, x):
    square = jax.custom_jvp(jnp.square)
    square.defjvps(lambda tangent, _, x: 2 * scale_tangent(scale, x) * tangent)
    return square(x)


def scale_first_operand_only(scale, x):
    def apply_rule(primals, tangents):
        assert isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
        return primals[0], scale * tangents[0]

    select_first = jax.custom_jvp(lambda x, y: x)
    select_first.defjvp(apply_rule, symbolic_zeros=True)
    return select_first(x, 1.0)


def scale_when_batched(scale, x):
    identity = jax.custom_batching.custom_vmap(lambda x: x)
    identity.def_vmap(lambda size, is_batched, x: (scale * x, True))
    return identity(x)


def scale_on_host(scale, x):
    return jax.pure_callback(lambda x: scale * np.asarray(x), x, x, vmap_method="expand_dims")


def trace_program(function, scale):
    return Program.trace(lambda x: function(scale, x), 1.0, origin=function)[0]


@pytest.mark.parametrize(
    "function",
    [
        scale_cotangent,
        scale_tangent,
        scale_second_derivative,
        scale_first_operand_only,
        scale_when_batched,
        scale_on_host,
        lambda scale, x: jax.lax.fori_loop(0, 2, lambda _, x: scale_cotangent(scale, x), x),
        lambda scale, x: jax.debug.callback(lambda x: print(scale, x), x),
    ],
)
def test_programs_differ_exactly_when_a_rule_or_callback_differs(function):
    first, same, other = (trace_program(function, scale) for scale in (1.0, 1.0, -1.0))
    assert (first, hash(first)) == (same, hash(same))
    assert first != other


def test_callbacks_that_write_to_different_lists_differ():
    def append_to(log, x):
        jax.debug.callback(lambda x: log.append(x), x)

    assert trace_program(append_to, []) != trace_program(append_to, [])


@pytest.mark.parametrize("function", [scale_when_batched, scale_on_host])
def test_sweep_uses_the_current_rule_or_callback(function):
    def apply_scale(x):
        return function(scale, x)

    for scale in 2.0, 3.0:
        assert_array_equal(jm.sweep(apply_scale, [1.0]).outputs, [scale])


def test_store_is_refused_after_a_batching_rule_changes(tmp_path):
    jm.sweep(functools.partial(scale_when_batched, 2.0), [1.0], store=tmp_path)
    with pytest.raises(ValueError, match="another computation"):
        jm.sweep(functools.partial(scale_when_batched, 3.0), [1.0], store=tmp_path)


def test_sweep_does_not_keep_its_closure_alive():
    def run_sweep(table):
        jm.sweep(lambda x: jax.nn.softmax(x * table)[0] + jax.nn.relu(x), [1.0])
        return weakref.ref(table)

    references = [run_sweep(np.arange(999.0)), run_sweep(jnp.arange(998.0))]
    gc.collect()
    assert [reference() is None for reference in references] == [True, True]


def test_program_of_a_solve_does_not_keep_tracers_alive():
    def trace_with(scale):
        def solve_scaled(x):
            return jm.solve(jm.MDP(x * np.ones((1, 1, 1)), scale * np.ones((1, 1)), 0.5)).values

        programs.append(Program.trace(solve_scaled, 1.0, origin=solve_scaled)[0])
        references.append(weakref.ref(scale))

    programs, references = [], []
    jax.vmap(trace_with)(np.ones(2))
    gc.collect()
    assert references[0]() is None
