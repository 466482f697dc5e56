"""A model as plain NumPy arrays that lose nothing."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmdp.core.inputs import is_traced, join_on_host, on_device
from jaxmdp.core.pytrees import vectorize
from jaxmdp.models.build import Declared, build_model
from jaxmdp.models.dense import Dense
from jaxmdp.models.listed import Listed
from jaxmdp.models.model import Discounts, Model
from jaxmdp.models.outcomes import attach_transition_rewards, tabulate_function_rewards
from jaxmdp.models.processes import MDP, MRP, Process, unwrap_with_rewards, wrap
from jaxmdp.models.sparse import Continued

# The most transitions of a function that are written out.
_MOST_COMPUTED = 2**28


class Arrays(NamedTuple):
    """The fields of a saved model. An `MRP` has one action. docs/files.md describes each."""

    kind: str
    dtype: str
    roundoff: float
    minimize: bool
    substochastic: bool
    probs: np.ndarray
    rewards: np.ndarray
    discount: Any
    next_states: np.ndarray | None = None
    owners: np.ndarray | None = None
    mask: np.ndarray | None = None
    terminal: np.ndarray | None = None
    reward_error: np.ndarray | None = None
    transition_rewards: np.ndarray | None = None
    exit_probs: np.ndarray | None = None
    exit_rewards: np.ndarray | None = None
    has_transition_rewards: np.ndarray | None = None

    @classmethod
    def of(cls, process: Process) -> "Arrays":
        """The arrays of a model. Those of a function are its successor lists."""
        model = unwrap_with_rewards(process)
        if is_traced(model):
            raise TypeError("a model under a JAX transform has no numbers to read yet")
        stored, next_states, owners = model.transitions, None, None
        if isinstance(stored, Dense | Listed):
            probs = join_on_host(stored.probs, stored.remainder)
            if isinstance(stored, Listed):
                next_states, owners = stored.pattern.next_states, stored.pattern.owners
        elif stored.size > _MOST_COMPUTED:
            raise ValueError(
                f"this function has {stored.size:,} transitions, too many to write out. "
                f"The limit is {_MOST_COMPUTED:,}"
            )
        else:
            lists = stored.as_given(with_actions=True)
            next_states, probs = lists.next_states, np.asarray(lists.probs)
        optional = next_states, owners, model.mask, model.terminal, model.reward_error
        return cls(
            "MDP" if isinstance(process, MDP) else "MRP",
            model.dtype.name,
            model.given_roundoff,
            model.minimize,
            model.substochastic,
            probs,
            join_on_host(model.rewards, model.reward_remainder),
            join_on_host(model.discount, model.discount_remainder),
            *jax.tree.map(np.asarray, optional),
            **_export_transition_rewards(model),
        )

    def build(self) -> Any:
        """The `MDP` or `MRP`, in float64 if its dtype and JAX's mode both allow that."""
        transitions: Any = self.probs
        if self.next_states is not None:
            transitions = Continued(self.next_states, self.probs, self.owners)
        options = Declared(
            self.mask, self.terminal, self.minimize, self.substochastic, self.roundoff
        )
        wide = self.dtype == "float64" and jax.dtypes.canonicalize_dtype(float) == np.float64
        rewards = self.rewards.astype(np.float64) if wide else self.rewards
        with jax.enable_x64(wide):
            model = build_model(transitions, {"rewards": rewards}, self.discount, options)
        if self.reward_error is not None:
            error = np.broadcast_to(self.reward_error, self.rewards.shape)
            model = dataclasses.replace(model, reward_error=on_device(error, model.dtype))
        if self.transition_rewards is not None:
            tables = self.transition_rewards, self.exit_probs, self.exit_rewards
            model = attach_transition_rewards(model, *tables, self.has_transition_rewards)
        kinds = Discounts.of(model.discount, model.discount_remainder)
        return wrap({"MDP": MDP, "MRP": MRP}[self.kind], model, kinds)


def _export_transition_rewards(model: Model) -> dict[str, Any]:
    if (kept := model.transition_rewards) is None:
        if isinstance(model.transitions, Dense | Listed):
            return {}
        rewards = vectorize(tabulate_function_rewards, model.transitions)
        return {"transition_rewards": jax.tree.map(np.asarray, rewards)}
    tables = {
        "transition_rewards": kept.rewards,
        "exit_probs": kept.exit_probs,
        "exit_rewards": kept.exit_rewards,
    }
    fields = {name: join_on_host(x.value, x.remainder) for name, x in tables.items() if x}
    return fields | {"has_transition_rewards": jax.tree.map(np.asarray, kept.is_present)}
