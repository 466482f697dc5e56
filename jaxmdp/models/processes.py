"""`MDP` and `MRP`, the models that users hold."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jaxmdp.core.inputs import as_array, check_axes, is_traced, join_on_host
from jaxmdp.core.pytrees import Shape, batch_shape
from jaxmdp.core.remainders import get_remainder, insert_axis, register_remainder
from jaxmdp.core.text import describe_range
from jaxmdp.models.build import Declared, build_from_function, build_model
from jaxmdp.models.model import Discounts, Model
from jaxmdp.models.normalization import normalize_rows, remove_row_scale
from jaxmdp.models.sparse import Sparse
from jaxmdp.models.verification import verify_model

Data = ArrayLike | list[Any] | tuple[Any, ...]
type SciPyMatrix = scipy.sparse.sparray | scipy.sparse.spmatrix

# A float32 value and its remainder resolve about 14 decimal digits.
_DISCOUNT_DECIMALS = 13


class Process:
    """An immutable pytree around a `Model`. One rebuilt from its leaves is checked on first use."""

    __slots__ = ("_discounts", "_model", "_normalized", "_trace_state")
    _model: Model
    """The leaves of the pytree, with rows as given."""
    _normalized: Model | None
    """The model to solve. None until the first use of a process rebuilt from its leaves."""
    _trace_state: Any
    """The trace in which traced leaves were unflattened. Only that one may set `_normalized`."""
    _discounts: Discounts
    """Known only until the process passes through a transform, so that it causes no retracing."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls, lambda process: ((process._model,), None), lambda _, parts: _unflatten(cls, *parts)
        )

    def _set_model(self, model: Model, discounts: Discounts) -> None:
        self._model, self._normalized = (
            remove_row_scale(model),
            normalize_rows(_drop_transition_rewards(model)),
        )
        self._discounts, self._trace_state = discounts, None

    def __repr__(self) -> str:
        model = self._model
        if not isinstance(model.rewards, Array):
            return f"{type(self).__name__}({model})"
        parts = [f"states={self.num_states}"]
        parts += [f"actions={model.num_actions}"] * isinstance(self, MDP)
        parts += [f"batch={self.batch_shape}"] * bool(self.batch_shape)
        parts += [f"discount={describe_range(model.discount, rest=model.discount_remainder)}"]
        flags = {
            "masked": model.mask is not None,
            "terminal states": model.terminal is not None,
            "substochastic": model.substochastic,
            "minimize": model.minimize,
        }
        parts += [name for name, holds in flags.items() if holds]
        return f"{type(self).__name__}({', '.join(parts)}, {model.transitions.kind}, {model.dtype})"

    @property
    def transitions(self) -> Any:
        """The rows as given: an array, a `Sparse`, or a SciPy matrix if they are uneven."""
        stored = (self._normalized or self._model).transitions
        transitions = stored.as_given(isinstance(self, MDP))
        probs = transitions.probs if isinstance(transitions, Sparse) else transitions
        register_remainder(probs, getattr(stored, "remainder", None), self._model.given_roundoff)
        return transitions

    @property
    def discount(self) -> Float[Array | np.ndarray, "*batch"]:
        """The discount of each member. Without `jax_enable_x64`, a float64 NumPy array."""
        value, remainder = self._model.discount, self._model.discount_remainder
        has_arrays = all(isinstance(x, Array | np.ndarray) for x in (value, remainder))
        if (
            has_arrays
            and not is_traced((value, remainder))
            and not jax.config.read("jax_enable_x64")
        ):
            return _join_discount(np.asarray(value), np.asarray(remainder))
        return register_remainder(value, remainder)

    @property
    def terminal(self) -> Bool[Array, "*batch S"] | None:
        """The terminal states, if any were given."""
        return self._model.terminal

    @property
    def substochastic(self) -> bool:
        """Whether the mass that a row lacks ends the episode."""
        return self._model.substochastic

    @property
    def num_states(self) -> int:
        """S."""
        return self._model.num_states

    @property
    def batch_shape(self) -> Shape:
        """The batch axes of all the arguments, broadcast together."""
        return batch_shape(self._model)


def _join_discount(
    value: Float[np.ndarray, "*batch"], remainder: Float[np.ndarray, "*batch"]
) -> Float[np.ndarray, "*batch"]:
    """Join a discount. A short decimal that splits into the same pair is returned exactly."""
    with np.errstate(invalid="ignore", over="ignore"):
        joined = join_on_host(value, remainder)
        joined = np.where(joined.astype(value.dtype) == value, joined, value)
        decimal = np.round(joined, _DISCOUNT_DECIMALS)
        is_same_pair = (decimal - value).astype(value.dtype) == remainder
    return np.where(is_same_pair, decimal, joined)


def _classify_discounts(discount: Data | None) -> Discounts:
    array = as_array(discount, "discount")
    return Discounts.of(array, get_remainder(array))


def wrap(cls: Any, model: Model, discounts: Discounts | None = None) -> Any:
    """A process of this class around a model that is already checked."""
    process = object.__new__(cls)
    process._set_model(model, discounts or Discounts())
    return process


def _unflatten(cls: Any, model: Model) -> Any:
    process = object.__new__(cls)
    process._model, process._normalized, process._discounts = model, None, Discounts()
    has_tracer = isinstance(getattr(model, "leak_range", None), jax.core.Tracer)
    process._trace_state = get_opaque_trace_state() if has_tracer else None
    return process


def unwrap(process: Process, cls: type[Process] = Process, verify_traced: bool = True) -> Model:
    """The normalized model of a process, which must be of this class.

    Without `verify_traced`, traced leaves keep their stored row statistics. That saves a pass over
    the transitions for a caller that proves no bound.
    """
    if not isinstance(process, cls):
        expected = "an MDP or an MRP" if cls is Process else f"an {cls.__name__}"
        raise TypeError(f"expected {expected}, not {type(process).__name__}")
    if process._normalized is not None:
        return process._normalized
    if not verify_traced and is_traced(process._model):
        return normalize_rows(_drop_transition_rewards(process._model))
    model = verify_model(process._model)
    if not is_traced(model) or process._trace_state == get_opaque_trace_state():
        process._normalized = model
    return model


def get_stored_model(process: Process) -> Model:
    """Return the leaves of a process, neither verified nor normalized."""
    return process._model


def unwrap_with_rewards(process: Process, cls: type[Process] = Process) -> Model:
    """Return the model of `unwrap` with its transition rewards."""
    model = unwrap(process, cls)
    if (kept := process._model.transition_rewards) is None:
        return model
    return dataclasses.replace(model, transition_rewards=jax.tree.map(jnp.asarray, kept))


def _drop_transition_rewards(model: Model) -> Model:
    if model.transition_rewards is None:
        return model
    return dataclasses.replace(model, transition_rewards=None)


def discounts_of(process: Process) -> Discounts:
    """The kinds of discount that a process may have."""
    if all(process._discounts):
        model = unwrap(process)
        return Discounts.of(model.discount, model.discount_remainder)
    return process._discounts


class MDP(Process):
    """A finite Markov decision process, or a batch of them.

    Leading axes of any argument are batch axes. They broadcast, and nothing shared is copied.

    Args:
        transitions: `[..., S, A, S]`, the probability of each next state; or a `Sparse`; or a SciPy
            matrix `[S * A, S]`. Rows that are masked or terminal are ignored. The others must sum
            to 1 within 1e-5, and are normalized.
        rewards: `[..., S, A]`. A reward of `-inf`, or a cost of `+inf`, forbids the action.
        discount: `[...]`, from 0 to 1.
        transition_rewards: Laid out as the probabilities are, in place of `rewards`. Solves use
            their mean. Samples and sensitivities use each one.
        state_rewards: `[..., S]`, paid in the state being left, in place of `rewards`.
        mask: `[..., S, A]`, true where an action is allowed.
        terminal: `[..., S]`, true for the states that are worth 0.
        minimize: Read rewards as costs. Values then come back as costs.
        substochastic: Use rows as given, and let them sum to less than 1. The missing mass ends
            the episode.

    Raises:
        ValueError: For a wrong shape, or for invalid numbers in concrete arrays. Under a JAX
            transform, an invalid member gives NaN wherever it is used.
    """

    __slots__ = ()

    def __init__(
        self,
        transitions: Data | Sparse | SciPyMatrix,
        rewards: Data | None = None,
        discount: Data | None = None,
        *,
        transition_rewards: Data | None = None,
        state_rewards: Data | None = None,
        mask: Data | None = None,
        terminal: Data | None = None,
        minimize: bool = False,
        substochastic: bool = False,
    ) -> None:
        forms = {
            "rewards": rewards,
            "transition_rewards": transition_rewards,
            "state_rewards": state_rewards,
        }
        options = Declared(mask, terminal, minimize, substochastic)
        model = build_model(transitions, forms, discount, options)
        self._set_model(model, _classify_discounts(discount))

    @classmethod
    def from_function(
        cls,
        step: Callable[[Any, Array, Array, Array], tuple[Any, Any, Any]],
        num_states: int,
        num_actions: int,
        num_events: int,
        discount: Data,
        params: Any = None,
        *,
        mask: Data | None = None,
        terminal: Data | None = None,
        minimize: bool = False,
        substochastic: bool = False,
    ) -> "MDP":
        """A model whose transitions come from a function, so that they need not fit in memory.

        Args:
            step: `step(params, state, action, event) -> (prob, next_state, reward)`, a JAX
                function of scalar indices. For each state and action, the probabilities of the
                events sum to 1.
            num_states: S.
            num_actions: A.
            num_events: The number of events, such as levels of demand.
            discount: As in `MDP`.
            params: Any pytree of arrays. Values are differentiable with respect to it. For a
                batch of parameters, use `jax.vmap`.
            mask: As in `MDP`.
            terminal: As in `MDP`.
            minimize: As in `MDP`.
            substochastic: As in `MDP`.
        """
        counts = {"num_states": num_states, "num_actions": num_actions, "num_events": num_events}
        options = Declared(mask, terminal, minimize, substochastic)
        model = build_from_function(step, params, counts, discount, options)
        return wrap(cls, model, _classify_discounts(discount))

    @property
    def rewards(self) -> Float[Array, "*batch S A"]:
        """The expected reward, or cost, of each state and action."""
        return register_remainder(self._model.rewards, self._model.reward_remainder)

    @property
    def mask(self) -> Bool[Array, "*batch S A"] | None:
        """The mask of allowed actions, if one was given."""
        return self._model.mask

    @property
    def minimize(self) -> bool:
        """Whether rewards are costs."""
        return self._model.minimize

    @property
    def num_actions(self) -> int:
        """A."""
        return self._model.num_actions


class MRP(Process):
    """A Markov reward process, or a batch of them: an `MDP` with nothing to choose.

    Args:
        transitions: `[..., S, S]`, the probability of each next state; or a `Sparse` of
            `[..., S, K]`; or a SciPy matrix `[S, S]`.
        rewards: `[..., S]`, paid in the state being left.
        discount: `[...]`, from 0 to 1.
        terminal: `[..., S]`, true for the states that are worth 0.
        substochastic: As in `MDP`.
    """

    __slots__ = ()

    def __init__(
        self,
        transitions: Data | Sparse | SciPyMatrix,
        rewards: Data,
        discount: Data,
        *,
        terminal: Data | None = None,
        substochastic: bool = False,
    ) -> None:
        transitions, size = _with_one_action(transitions)
        payoffs = as_array(rewards, "rewards")
        check_axes(payoffs, "rewards", "S", (size,))
        forms = {"rewards": insert_axis(payoffs, -1)}
        options = Declared(None, terminal, False, substochastic)
        model = build_model(transitions, forms, discount, options)
        self._set_model(model, _classify_discounts(discount))

    @property
    def rewards(self) -> Float[Array, "*batch S"]:
        """The reward of each state."""
        return register_remainder(self._model.rewards[..., 0], self._model.reward_remainder)


def _with_one_action(transitions: Any) -> tuple[Any, int]:
    """A reward process's transitions as those of a decision process, and the number of states."""
    if isinstance(transitions, Sparse):
        tables = [as_array(getattr(transitions, name), name) for name in ("next_states", "probs")]
        if min(table.ndim for table in tables) < 2:
            raise ValueError("an MRP's next_states and probs must have shape [..., S, K]")
        check_axes(tables[1], "probs", "S, K", tables[0].shape[-2:])
        return Sparse(*(insert_axis(table, -2) for table in tables)), tables[0].shape[-2]
    is_matrix = scipy.sparse.issparse(transitions)
    probs = transitions if is_matrix else as_array(transitions, "transitions")
    size = probs.shape[-1] if probs.ndim else 1
    check_axes(probs, "transitions", "S, S", (size, size))
    return probs if is_matrix else insert_axis(probs, -2), size
