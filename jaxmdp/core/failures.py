"""Failures under a transform, where nothing can be raised.

A reported status is a named identity operation in the jaxpr. It therefore survives transforms and
JAX's tracing caches, and `evaluate_with_failure_flag` finds it at any depth.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core.primitives import name_p
from jaxtyping import Bool, Int

from jaxmdp.core.programs import bind_equation, operations_in
from jaxmdp.core.remainders import Tracked, bind_tracked_equation, get_value, is_request

_STATUS_NAME, _IGNORED_SCOPE = "jaxmdp_status", "jaxmdp_ignored_statuses"
# Primitives whose outputs are those of their only jaxpr, once nothing differentiates them.
_CALL_PRIMITIVES = frozenset(
    ["closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit", "remat2"]
)

type _Evaluation = tuple[list[Any], Bool[Array, ""]]


def report_status(status: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
    """Mark and return a status, which is 0 for success."""
    return name_p.bind(status, name=_STATUS_NAME)


def ignore_statuses() -> contextlib.AbstractContextManager[Any]:
    """Open a scope for code that handles the failures reported inside it."""
    return jax.named_scope(_IGNORED_SCOPE)


def evaluate_with_failure_flag(jaxpr: core.Jaxpr, *operands: Any) -> _Evaluation:
    """Return the outputs of `jaxpr`, and whether it reported a nonzero status.

    `operands` are its constants followed by its arguments. Only the branches and iterations that
    run count. The result supports `vmap`, but loses custom derivative rules. A `Tracked` operand
    supplies its remainder to each `request_remainder` that it reaches unchanged.
    """
    return _Interpreter().evaluate_values(jaxpr, *operands)


def find_requested_remainders(jaxpr: core.Jaxpr, *operands: Any) -> list[int]:
    """Return the sources of the `Tracked` operands that reach a `request_remainder`."""
    interpreter = _Interpreter()
    if any(map(is_request, operations_in(jaxpr))):
        jax.eval_shape(lambda *args: interpreter.evaluate_values(jaxpr, *args), *operands)
    return sorted(interpreter.requested_sources)


def _reports_status(equation: core.JaxprEqn) -> bool:
    if equation.primitive is name_p:
        is_reporting = equation.params["name"] == _STATUS_NAME
    else:
        jaxprs = core.jaxprs_in_params(equation.params)
        is_reporting = any(_reports_status(inner) for jaxpr in jaxprs for inner in jaxpr.eqns)
    return is_reporting and _IGNORED_SCOPE not in str(equation.source_info.name_stack)


def _forwards_remainder(equation: core.JaxprEqn, inputs: list[Any]) -> bool:
    """Whether the interpreter must enter an equation to track the remainder of an input."""
    if not any(isinstance(operand, Tracked) for operand in inputs):
        return False
    if equation.primitive.name in _CALL_PRIMITIVES:
        return True
    jaxprs = core.jaxprs_in_params(equation.params)
    return any(is_request(inner) for jaxpr in jaxprs for inner in operations_in(jaxpr))


class _Interpreter:
    def __init__(self) -> None:
        self.requested_sources: set[int] = set()

    def evaluate_values(self, jaxpr: core.Jaxpr, *operands: Any) -> _Evaluation:
        outputs, flag = self._evaluate_jaxpr(jaxpr, *operands)
        return list(map(get_value, outputs)), flag

    def _evaluate_jaxpr(self, jaxpr: core.Jaxpr, *operands: Any) -> _Evaluation:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), operands, strict=True))
        has_failed = jnp.array(False)

        def read_atom(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            inputs, is_reporting = list(map(read_atom, equation.invars)), _reports_status(equation)
            if is_request(equation) and isinstance(inputs[0], Tracked):
                self.requested_sources.update(inputs[0].sources)
                outputs = [inputs[0].remainder]
            elif is_reporting or _forwards_remainder(equation, inputs):
                with equation.ctx.manager:
                    outputs, flag = self._evaluate_equation(equation, inputs)
                has_failed = has_failed | flag if is_reporting else has_failed
            else:
                outputs = bind_tracked_equation(equation, inputs)
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read_atom, jaxpr.outvars)), has_failed

    def _evaluate_closed(self, jaxpr: Any, *arguments: Any) -> _Evaluation:
        return self.evaluate_values(jaxpr, *jaxpr.consts, *arguments)

    def _evaluate_equation(self, equation: core.JaxprEqn, inputs: list[Any]) -> _Evaluation:
        name, params = equation.primitive.name, equation.params
        if equation.primitive is name_p:
            return inputs, jnp.any(inputs[0] != 0)
        if name in _CALL_PRIMITIVES:
            jaxpr: Any = next(iter(core.jaxprs_in_params(params)))
            return self._evaluate_jaxpr(jaxpr, *jaxpr.consts, *inputs)
        if name == "cond":
            branches = [functools.partial(self._evaluate_closed, x) for x in params["branches"]]
            return lax.switch(inputs[0], branches, *inputs[1:])
        if name == "scan":
            return self._evaluate_scan(params, inputs)
        if name == "while":
            return self._evaluate_while(params, inputs)
        inputs = list(map(get_value, inputs))
        outputs = bind_equation(equation, inputs)
        if name == "custom_vmap_call":
            # The outputs must come from the batching rule, which has no output for the flag.
            return outputs, self._evaluate_closed(params["call"], *inputs)[1]
        return outputs, jnp.array(False)

    def _evaluate_scan(self, params: dict[str, Any], inputs: Sequence[Any]) -> _Evaluation:
        constants, initial, sequences = map(list, params["ft_in"].update(inputs).unpack())
        initial = list(map(get_value, initial))

        def run_body(state: _Evaluation, elements: list[Any]) -> tuple[_Evaluation, list[Any]]:
            outputs, flag = self._evaluate_closed(params["jaxpr"], *constants, *state[0], *elements)
            return (outputs[: len(initial)], state[1] | flag), outputs[len(initial) :]

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        (carry, flag), stacked = lax.scan(
            run_body, (initial, jnp.array(False)), sequences, **options
        )
        return [*carry, *stacked], flag

    def _evaluate_while(self, params: dict[str, Any], inputs: Sequence[Any]) -> _Evaluation:
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]

        def evaluate_predicate(carry: list[Any], has_failed: Bool[Array, ""]) -> tuple[Any, ...]:
            (predicate,), flag = self._evaluate_closed(
                params["cond_jaxpr"], *inputs[:body_start], *carry
            )
            return predicate, carry, has_failed | flag

        def run_body(state: tuple[Any, ...]) -> tuple[Any, ...]:
            predicate, carry, has_failed = state
            constants = inputs[body_start:carry_start]
            outputs, flag = self._evaluate_closed(params["body_jaxpr"], *constants, *carry)
            if jnp.ndim(predicate):
                # A vmapped loop has a predicate per element. Finished elements keep their carry.
                axes = range(predicate.ndim)
                outputs = [
                    lax.select(lax.broadcast_in_dim(predicate, new.shape, axes), new, old)
                    for new, old in zip(outputs, carry, strict=True)
                ]
            return evaluate_predicate(outputs, has_failed | flag)

        initial = evaluate_predicate(list(map(get_value, inputs[carry_start:])), jnp.array(False))
        return lax.while_loop(lambda state: jnp.any(state[0]), run_body, initial)[1:]


def mark_failures[T](status: Array, results: T) -> T:
    """Report a status for each member, and put NaN or -1 in the results of those that failed."""
    return _spoil(report_status(status), results)


@jax.jit
def _spoil(status: Array, results: Any) -> Any:
    def mark(x: Array) -> Array:
        failed = (status != 0).reshape(status.shape + (1,) * (x.ndim - status.ndim))
        if jnp.issubdtype(x.dtype, jnp.integer):
            return jnp.where(failed, -1, x)
        # Adding NaN, unlike selecting it, leaves the derivative to the one rule.
        return x + jnp.where(failed, jnp.nan, 0.0)

    return jax.tree.map(mark, results)
