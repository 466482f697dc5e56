"""Each solver under test, in its own format and asked for the same accuracy."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.sparse import csr_array

import jaxmdp as jm
from benchmarks.workloads import Inventory, Listed, Workload, as_matrix

TOLERANCE = Workload.tolerance


@dataclasses.dataclass(frozen=True)
class Contender:
    """A way from NumPy arrays to optimal values."""

    name: str
    build: Callable[[np.ndarray, np.ndarray, float], Any]
    solve: Callable[[Any], Any]
    is_peer: bool = True
    keeps_state: bool = False
    """Whether a second solve would start from the first one's answer."""


def ours(workload: Workload) -> Contender:
    """jaxmdp with its default solver."""
    return Contender(
        "jaxmdp",
        lambda P, R, _: workload.mdp(P, R),
        lambda mdp: jm.solve(mdp, tol=workload.tolerance).values,
        is_peer=False,
    )


def rivals(workload: Workload) -> Iterator[Contender]:
    """The plain JAX baselines, and each method of each installed peer that takes the workload."""
    peers: dict[str, Callable[[], Iterator[Contender]]]
    if isinstance(workload, Inventory):
        peers = {"mdpax": partial(_mdpax, workload)}
    elif isinstance(workload, Listed):
        peers = {"quantecon": partial(_quantecon, False), "mdpsolver": _mdpsolver}
    else:
        peers = {
            "jax": _plain,
            "quantecon": partial(_quantecon, True),
            "mdpsolver": _mdpsolver,
            "mdptoolbox": _toolbox,
            "jaxdp": _jaxdp,
        }
    for module, methods in peers.items():
        if not importlib.util.find_spec(module):
            print(f"{module} is not installed: skipped")
            continue
        yield from (c for c in methods() if not any(part in c.name for part in workload.too_slow))


def _plain() -> Iterator[Contender]:
    for name, method in ("VI", _plain_value_iteration), ("PI", _plain_policy_iteration):
        mapped = jax.jit(jax.vmap(method, (0, 0, None)))
        yield Contender(f"plain vmap {name}", _on_device, partial(_unpack, mapped), is_peer=False)


def _matrix(P: np.ndarray | jm.Sparse) -> Any:
    return as_matrix(P) if isinstance(P, jm.Sparse) else csr_array(P.reshape(-1, len(P)))


def _on_device(*arrays: Any) -> Any:
    return jax.device_put(arrays)


def _unpack(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return function(*args)


def _one_by_one(name: str, build: Any, solve: Any, keeps_state: bool = False) -> Contender:
    return Contender(
        name,
        lambda P, R, discount: [build(p, r, discount) for p, r in zip(P, R, strict=True)],
        lambda members: [solve(member) for member in members],
        keeps_state=keeps_state,
    )


def _iterate_to_span(backup: Callable[[Array], Array], size: int, discount: Array) -> Array:
    """Value iteration with the span rule and its midpoint."""
    horizon = discount / (1 - discount)

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values = backup(carry[0])
        return values, values - carry[0]

    start = step((jnp.zeros(size), jnp.zeros(size)))
    values, change = lax.while_loop(lambda c: horizon * jnp.ptp(c[1]) > 2 * TOLERANCE, step, start)
    return values + horizon * (change.min() + change.max()) / 2


def _iterate_policies(
    q_values: Callable[[Array], Array],
    evaluate: Callable[[Array], Array],
    size: int,
    discount: Array,
) -> Array:
    """Policy iteration, stopped on the residual so that ties cannot make it cycle."""

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values = evaluate(carry[1].argmax(-1))
        return values, q_values(values)

    def unfinished(carry: tuple[Array, Array]) -> Array:
        return jnp.abs(carry[1].max(-1) - carry[0]).max() > TOLERANCE * (1 - discount)

    return lax.while_loop(unfinished, step, (jnp.zeros(size), q_values(jnp.zeros(size))))[0]


def _plain_value_iteration(P: Array, R: Array, discount: Array) -> Array:
    return _iterate_to_span(lambda v: (R + discount * (P @ v)).max(-1), len(R), discount)


def _plain_policy_iteration(P: Array, R: Array, discount: Array) -> Array:
    def evaluate(actions: Array) -> Array:
        rows = jnp.arange(len(R)), actions
        return jnp.linalg.solve(jnp.eye(len(R)) - discount * P[rows], R[rows])

    return _iterate_policies(lambda v: R + discount * (P @ v), evaluate, len(R), discount)


def as_quantecon(P: Any, R: np.ndarray, discount: float, dense: bool) -> Any:
    """One member in QuantEcon's product form, or in its form of pairs."""
    from quantecon.markov import DiscreteDP

    if dense:
        return DiscreteDP(R, P, discount)
    return DiscreteDP(R.ravel(), _matrix(P), discount, *np.divmod(np.arange(R.size), R.shape[1]))


def _quantecon(is_dense: bool) -> Iterator[Contender]:
    def solve(method: str, model: Any) -> np.ndarray:
        return model.solve(method, epsilon=2 * TOLERANCE, max_iter=10**6).v

    for method in "pi", "mpi":
        name = f"QuantEcon {method.upper()}"
        yield _one_by_one(name, partial(as_quantecon, dense=is_dense), partial(solve, method))
    if is_dense:
        yield _one_by_one(
            "QuantEcon MPI, sparse", partial(as_quantecon, dense=False), partial(solve, "mpi")
        )


def as_mdpsolver(P: Any, R: np.ndarray, discount: float) -> Any:
    """One member as mdpsolver's lists."""
    import mdpsolver

    if isinstance(P, jm.Sparse):
        probs, columns = P.probs.tolist(), P.next_states.tolist()
    else:
        probs = [[row[row > 0].tolist() for row in state] for state in P]
        columns = [[row.nonzero()[0].tolist() for row in state] for state in P]
    model = mdpsolver.model()
    model.mdp(discount=discount, rewards=R.tolist(), tranMatProbs=probs, tranMatColumns=columns)
    return model


def _mdpsolver() -> Iterator[Contender]:
    def solve(model: Any, **options: Any) -> list[float]:
        model.solve(tolerance=TOLERANCE, makeFinalCheck=False, **options)
        return model.getValueVector()

    for method in "vi", "pi", "mpi":
        for parallel in False, True:
            name = f"mdpsolver {method.upper()}{', parallel' * parallel}"
            run = partial(solve, algorithm=method, parallel=parallel)
            yield _one_by_one(name, as_mdpsolver, run, keeps_state=True)


def _toolbox() -> Iterator[Contender]:
    from mdptoolbox.mdp import PolicyIteration

    def build(P: np.ndarray, R: np.ndarray, discount: float) -> Any:
        return PolicyIteration(np.ascontiguousarray(P.swapaxes(0, 1)), R, discount, max_iter=100)

    def solve(model: Any) -> tuple[float, ...]:
        model.run()
        return model.V

    yield _one_by_one("pymdptoolbox PI", build, solve, keeps_state=True)


def _mdpax(workload: Workload) -> Iterator[Contender]:
    from mdpax.problems import DeMoorSingleProductPerishable
    from mdpax.solvers import ValueIteration

    # Each solver object compiles anew, so one is kept and reset.
    @functools.cache
    def solver(discount: float) -> Any:
        problem = DeMoorSingleProductPerishable(max_useful_life=workload.family())
        return ValueIteration(problem, gamma=discount, epsilon=workload.tolerance, verbose=0)

    def solve(solver: Any) -> Array:
        solver.values, solver.iteration = jnp.zeros_like(solver.values), 0
        solver.solve()
        # It returns values without the span correction, which takes one more backup to find.
        improved = solver._iteration_step()[0]
        rise = (improved - solver.values) * solver.gamma / (1 - solver.gamma)
        return (improved + (rise.min() + rise.max()) / 2)[None]

    yield Contender("mdpax VI", lambda P, R, discount: solver(discount), solve)


def _jaxdp() -> Iterator[Contender]:
    import chex
    import jaxdp

    # Its checks of values cannot run under `jit`.
    chex.disable_asserts()

    def build(P: np.ndarray, R: np.ndarray, discount: float) -> Any:
        transitions = np.moveaxis(P, 1, -1)
        rewards = np.broadcast_to(R.swapaxes(1, 2)[..., None], transitions.shape)
        return _on_device(transitions, rewards, discount)

    def solve(method: str, transitions: Array, rewards: Array, discount: Array) -> Array:
        actions, size, _ = transitions.shape
        mdp = jaxdp.MDP(
            transition=transitions,
            reward=rewards,
            initial=jnp.full(size, 1 / size),
            terminal=jnp.zeros(size),
        )
        if method == "VI":
            backup = partial(jaxdp.bellman_opt_op.v, mdp, gamma=discount)
            return _iterate_to_span(backup, size, discount)
        expected = jaxdp.reward.sa(mdp)
        return _iterate_policies(
            lambda v: (expected + discount * jaxdp.trans_op.sa(mdp, v)).T,
            lambda chosen: jaxdp.policy_eval.v(mdp, jax.nn.one_hot(chosen, actions).T, discount),
            size,
            discount,
        )

    for method in "VI", "PI":
        mapped = jax.jit(jax.vmap(partial(solve, method), (0, 0, None)))
        yield Contender(f"jaxdp {method}", build, partial(_unpack, mapped))
