"""Models from economics."""

import numpy as np
from jax.typing import ArrayLike

from jaxmdp.core.inputs import check_axes, check_count
from jaxmdp.models.processes import Data
from jaxmdp.problems.tables import Tables, library, problem, stack


@problem
def bus_engine(
    num_states: int = 90,
    discount: Data = 0.9999,
    *,
    replacement_cost: ArrayLike = 10.075,
    maintenance_cost: ArrayLike = 2.293,
    increments: Data = (1682 / 4292, 2555 / 4292, 55 / 4292),
) -> Tables:
    """The bus engine of Rust (1987), at his estimates for group 4. Solve it at `temperature=1`.

    A state is the mileage. Action 0 keeps the engine, and costs `0.001 * maintenance_cost` times
    the state. Action 1 replaces it, and starts from 0. The mileage then rises by j states with the
    chance `increments[j]`.
    """
    check_count("num_states", num_states)
    mileage, probs = np.arange(num_states), library(increments).asarray(increments)
    next_states = np.minimum(stack(mileage, 0)[..., None] + np.arange(len(probs)), mileage[-1])
    rewards = -stack(0.001 * maintenance_cost * mileage, replacement_cost)
    return Tables(next_states, probs, rewards, discount)


@problem
def savings(
    wealth_levels: int = 100,
    discount: Data = 0.96,
    *,
    max_wealth: ArrayLike = 20.0,
    interest: ArrayLike = 0.01,
    risk_aversion: ArrayLike = 1.0,
    incomes: Data = (0.1, 1.0),
    income_law: Data = ((0.9, 0.1), (0.1, 0.9)),
) -> Tables:
    """A household that saves against a varying income, as in Aiyagari (1994).

    A state is `wealth level * len(incomes) + income level`, and an action is the next wealth level.
    What is left is spent, must be positive, and has the utility (c^(1 - σ) - 1) / (1 - σ), where σ
    is `risk_aversion`. That is log c at σ = 1.
    """
    check_count("wealth_levels", wealth_levels)
    xp = library(max_wealth, interest, risk_aversion, incomes, income_law)
    income, law = xp.asarray(incomes), xp.asarray(income_law)
    check_axes(law, "income_law", "incomes, incomes", (len(income), len(income)))
    wealth = max_wealth * np.linspace(0, 1, wealth_levels)
    spent = ((1 + interest) * wealth[:, None] + income).reshape(-1, 1) - wealth
    logs = xp.log(xp.where(spent > 0, spent, 1))
    power = (1 - risk_aversion) * logs
    # The series keeps the value and its derivatives right around σ = 1.
    tiny = xp.abs(power) < 1e-4
    safe = xp.where(tiny, 1, power)
    growth = xp.where(
        tiny, 1 + power / 2 * (1 + power / 3 * (1 + power / 4)), xp.expm1(safe) / safe
    )
    next_states = np.arange(len(spent)).reshape(wealth_levels, -1)
    probs = xp.tile(law, (wealth_levels, 1))[:, None]
    return Tables(next_states, probs, logs * growth, discount, mask=spent > 0)
