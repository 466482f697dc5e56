"""Finite Markov decision processes in JAX: batched, certified and differentiable."""

from jaxmdp import learn, plot, problems
from jaxmdp.analysis.descent import DesignStatus
from jaxmdp.analysis.design import Design, design
from jaxmdp.analysis.projections import project_discount, project_rows
from jaxmdp.analysis.sensitivity import Sensitivity, sensitivity
from jaxmdp.analysis.visits import occupancy, stationary_distribution
from jaxmdp.bellman.operators import (
    bellman_expectation,
    bellman_expectation_q,
    bellman_optimality,
    bellman_optimality_q,
    greedy,
    induced_mrp,
    q_values,
)
from jaxmdp.criteria.solution import AverageSolution, Solution, SolveError, Status
from jaxmdp.engine.api import evaluate, solve, solve_average
from jaxmdp.interop.environments import from_gymnasium
from jaxmdp.interop.files import load, save
from jaxmdp.interop.libraries import from_quantecon, from_toolbox
from jaxmdp.interop.stacking import stack
from jaxmdp.models.processes import MDP, MRP
from jaxmdp.models.sparse import Sparse
from jaxmdp.solvers.auto import Auto
from jaxmdp.solvers.base import Solver
from jaxmdp.solvers.gauss_seidel import GaussSeidel
from jaxmdp.solvers.krylov import Krylov
from jaxmdp.solvers.modified_policy_iteration import ModifiedPolicyIteration, Neumann
from jaxmdp.solvers.policy_iteration import Direct, PolicyIteration
from jaxmdp.solvers.prioritized_sweeping import PrioritizedSweeping
from jaxmdp.solvers.q_iteration import QIteration
from jaxmdp.solvers.value_iteration import Iterative, ValueIteration
from jaxmdp.sweeps.members import grid
from jaxmdp.sweeps.sweep import Sweep, load_sweep, sweep

__version__ = "0.2.0"

__all__ = [
    "MDP",
    "MRP",
    "Auto",
    "AverageSolution",
    "Design",
    "DesignStatus",
    "Direct",
    "GaussSeidel",
    "Iterative",
    "Krylov",
    "ModifiedPolicyIteration",
    "Neumann",
    "PolicyIteration",
    "PrioritizedSweeping",
    "QIteration",
    "Sensitivity",
    "Solution",
    "SolveError",
    "Solver",
    "Sparse",
    "Status",
    "Sweep",
    "ValueIteration",
    "bellman_expectation",
    "bellman_expectation_q",
    "bellman_optimality",
    "bellman_optimality_q",
    "design",
    "evaluate",
    "from_gymnasium",
    "from_quantecon",
    "from_toolbox",
    "greedy",
    "grid",
    "induced_mrp",
    "learn",
    "load",
    "load_sweep",
    "occupancy",
    "plot",
    "problems",
    "project_discount",
    "project_rows",
    "q_values",
    "save",
    "sensitivity",
    "solve",
    "solve_average",
    "stack",
    "stationary_distribution",
    "sweep",
]
