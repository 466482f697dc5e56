"""The same solve through each way of calling it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxmdp as jm
from benchmarks.contenders import ours
from benchmarks.timing import Case, median_seconds
from benchmarks.workloads import Dense, Inventory
from tests import reference


def _read_once(table: Array) -> Array:
    """The fastest way to read every entry: a product for long rows, else a maximum."""
    length = table.shape[-1]
    if length < 16 or table.dtype.kind == "i":
        return table.max()
    return table.reshape(-1, length) @ jnp.ones(length)


def time_interfaces(case: Case) -> dict[str, float]:
    """Milliseconds for each interface, with the arrays already on the device."""
    workload, solve = case.workload, ours(case.workload).solve
    P, R = jax.device_put((case.P, case.R))
    mdp = workload.mdp(P, R)

    def loss(P: Array, R: Array) -> Array:
        return solve(workload.mdp(P, R))[:, 0].sum()

    gradient = jax.value_and_grad(loss, 1)
    # The values are linear in the optimal policy's rewards, which checks the gradient.
    linear, share = (gradient(P, R)[1] * R).sum((1, 2)), case.exact[:, 0]
    if isinstance(workload, Inventory):
        # Here R is only one of the costs.
        share = (workload.exact(case.P, case.R * (1 + 1e-4)) - case.exact)[:, 0] / 1e-4
    np.testing.assert_allclose(linear, share, atol=2 * workload.tolerance)
    mapped = {"jit(vmap)": jax.jit(jax.vmap(solve))} if isinstance(workload, Dense) else {}
    seconds = {}
    for name, function in ({"eager": solve, "jit": jax.jit(solve)} | mapped).items():
        assert reference.distance(function(mdp), case.exact).max() <= workload.tolerance
        seconds[name] = median_seconds(function, mdp)
    seconds |= {
        "build and solve": median_seconds(loss, P, R),
        "with gradient": median_seconds(gradient, P, R),
        "jit build and solve": median_seconds(jax.jit(loss), P, R),
        "jit with gradient": median_seconds(jax.jit(gradient), P, R),
    }
    with jax.enable_x64(False):
        narrow = workload.mdp(case.P, case.R)
        reference.assert_certified(jm.solve(narrow), case.exact)
        seconds["float32"] = median_seconds(jm.solve, narrow)
    one_pass = jax.jit(lambda P: jax.tree.map(_read_once, P))
    seconds["one pass over P"] = median_seconds(one_pass, mdp.transitions)
    return {name: 1e3 * value for name, value in seconds.items()}
