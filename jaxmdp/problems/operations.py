"""Models from operations research."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxmdp.core.inputs import check_count
from jaxmdp.core.numerics import lenient_promotion, matmul
from jaxmdp.models.processes import MDP, Data
from jaxmdp.problems.tables import Tables, library, problem, rest_of, stack


@problem
def queue(
    num_states: int = 100,
    discount: Data = 0.98,
    *,
    arrival: Data = 0.2,
    service: Data = (0.2, 0.4, 0.6, 0.8),
    service_costs: Data | None = None,
    holding_cost: ArrayLike = 1.0,
) -> Tables:
    """A queue with a choice of service rates, as in de Farias and Van Roy (2003). It minimises.

    A state is the number waiting. In each step some arrive, or some leave, or nothing happens.

    Args:
        num_states: One more than the most that can wait.
        discount: As in `MDP`.
        arrival: The chance that one arrives; or `[n]`, that 1, 2, ... n do.
        service: `[A]`, the chance that one leaves under each action; or `[A, n]`.
        service_costs: `[A]`, the cost of each action; by default 60 times the cube of its rate.
        holding_cost: The cost of each who waits, for each step.
    """
    check_count("num_states", num_states)
    xp = library(arrival, service, service_costs, holding_cost)
    up, down = xp.atleast_1d(xp.asarray(arrival)), xp.atleast_1d(xp.asarray(service))
    down = down.reshape(len(down), -1)
    rate = down.sum(-1, keepdims=True)
    rest = rest_of(up.sum() + rate)
    probs = xp.concatenate([down[:, ::-1], rest, xp.broadcast_to(up, (len(down), len(up)))], -1)
    waiting = np.arange(num_states)[:, None]
    next_states = (waiting + np.arange(-down.shape[1], len(up) + 1)).clip(0, num_states - 1)
    serving = 60 * rate[:, 0] ** 3 if service_costs is None else xp.asarray(service_costs)
    costs = holding_cost * waiting + serving
    return Tables(next_states[:, None], probs, costs, discount, minimize=True)


@problem
def car_rental(
    max_cars: int = 20,
    max_moved: int = 5,
    discount: Data = 0.9,
    *,
    request_rates: Data = (3.0, 4.0),
    return_rates: Data = (3.0, 2.0),
    rental_price: ArrayLike = 10.0,
    moving_cost: ArrayLike = 2.0,
) -> Tables:
    """Jack's car rental, of Sutton and Barto (2018), Example 4.2, with whole Poisson laws.

    A state is `(max_cars + 1) * cars at the first site + cars at the second`. Action a moves
    `a - max_moved` cars from the first site to the second.
    """
    check_count("max_cars", max_cars)
    check_count("max_moved", max_moved, least=0)
    xp = library(request_rates, return_rates)
    rates = zip(xp.asarray(request_rates), xp.asarray(return_rates), strict=True)
    (law_1, rentals_1), (law_2, rentals_2) = (_car_site(max_cars, *pair) for pair in rates)
    cars_1, cars_2 = np.divmod(np.arange((max_cars + 1) ** 2)[:, None], max_cars + 1)
    moved = np.arange(-max_moved, max_moved + 1)
    first, second = (cars_1 - moved).clip(0, max_cars), (cars_2 + moved).clip(0, max_cars)
    probs = (law_1[first][..., None] * law_2[second][..., None, :]).reshape(*first.shape, -1)
    rewards = rental_price * (rentals_1[first] + rentals_2[second]) - moving_cost * np.abs(moved)
    return Tables(None, probs, rewards, discount, mask=(moved <= cars_1) & (-moved <= cars_2))


def _car_site(most: int, requests: Any, returns: Any) -> tuple[Any, Any]:
    """The law of tomorrow's cars given this morning's, and the expected rentals."""
    cars, xp = np.arange(most + 1), library(requests, returns)
    compute_poisson = _compute_poisson if xp is np else _compute_differentiable_poisson
    multiply = np.matmul if xp is np else matmul

    def falling(rate: Any) -> Any:
        """The law of max(cars - Poisson, 0)."""
        counts = cars[:, None] - cars
        pmf, tail = compute_poisson(most, 1.0 * rate)
        return xp.where(cars == 0, tail[:, None], xp.where(counts >= 0, pmf[counts.clip(0)], 0))

    left = falling(requests)
    return multiply(left, falling(returns)[::-1, ::-1]), cars - (left * cars).sum(-1)


def _compute_poisson(
    max_count: int, rate: Float[Array, ""]
) -> tuple[Float[Array, " max_count+1"], Float[Array, " max_count+1"]]:
    """Compute P(N = k) and P(N >= k) of a Poisson variable N, for k from 0 to `max_count`."""
    counts, xp = np.arange(max_count + 1.0), library(rate)
    special = _special(xp)
    pmf = xp.exp(special.xlogy(counts, rate) - rate - scipy.special.gammaln(counts + 1))
    return pmf, xp.where(counts == 0, 1, special.gammainc(counts.clip(1), rate))


# Automatic differentiation of `xlogy` and `gammainc` gives NaN at rate 0.
_compute_differentiable_poisson = jax.custom_jvp(_compute_poisson, nondiff_argnums=(0,))


@_compute_differentiable_poisson.defjvp
def _differentiate_poisson(
    max_count: int, primals: tuple[Float[Array, ""]], tangents: tuple[Float[Array, ""]]
) -> Any:
    with lenient_promotion():
        pmf, tail = _compute_differentiable_poisson(max_count, jnp.asarray(primals[0]))
        previous_pmf = jnp.pad(pmf[:-1], (1, 0))
        return (pmf, tail), ((previous_pmf - pmf) * tangents[0], previous_pmf * tangents[0])


def inventory(
    life: int = 2,
    discount: Data = 0.99,
    *,
    issue: Literal["lifo", "fifo"] = "lifo",
    max_order: int = 10,
    max_demand: int = 100,
    demand_mean: ArrayLike = 4.0,
    demand_variation: ArrayLike = 0.5,
    order_cost: ArrayLike = 3.0,
    shortage_cost: ArrayLike = 5.0,
    waste_cost: ArrayLike = 7.0,
    holding_cost: ArrayLike = 1.0,
) -> MDP:
    """The perishable stock of De Moor, Gijsbrechts and Boute (2022), with a lead time of 1.

    A state's digits in base `max_order + 1` are the stock of each age, newest first. An action is
    the order. Demand follows a rounded gamma law, whose standard deviation is `demand_variation`
    times its mean. It is met from the newest stock ("lifo") or the oldest. Rewards are negative.
    """
    for name, count in {"life": life, "max_order": max_order, "max_demand": max_demand}.items():
        check_count(name, count)
    if issue not in ("lifo", "fifo"):
        raise ValueError(f"issue must be 'lifo' or 'fifo', not {issue!r}")
    with lenient_promotion():
        law = demand_law(max_demand, demand_mean, demand_variation)
        costs = stack(order_cost, shortage_cost, waste_cost, holding_cost)
        base = max_order + 1
        step, sizes = inventory_step(life, issue, base), (base**life, base, max_demand + 1)
        return MDP.from_function(step, *sizes, discount, (law, 1.0 * costs))


def demand_law(most: int, mean: Any, variation: Any) -> Float[Array, " most+1"]:
    """A gamma law rounded to whole numbers, with its tail on the last."""
    xp, shape = library(mean, variation), 1 / variation**2
    above = _special(xp).gammaincc(shape, (np.arange(most) + 0.5) * shape / mean)
    return xp.maximum(xp.concatenate([1 - above[:1], above[:-1] - above[1:], above[-1:]]), 0)


@functools.cache
def inventory_step(life: int, issue: str, base: int) -> Callable[..., tuple[Array, Array, Array]]:
    """One transition. The same function is returned each time, so that it compiles once."""

    def step(params: Any, state: Array, order: Array, demand: Array) -> tuple[Array, Array, Array]:
        law, costs = params
        stock, unmet = [state // base**age % base for age in reversed(range(life))], demand
        for age in range(life) if issue == "lifo" else reversed(range(life)):
            sold = jnp.minimum(stock[age], unmet)
            stock[age], unmet = stock[age] - sold, unmet - sold
        *held, wasted = stock
        next_state = order
        for count in held:
            next_state = base * next_state + count
        paid = costs[0] * order + costs[1] * unmet + costs[2] * wasted + costs[3] * sum(held)
        return law[demand], next_state, -paid

    return step


def _special(xp: Any) -> Any:
    return scipy.special if xp is np else jax.scipy.special
