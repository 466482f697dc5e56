"""The progress bar, and Ctrl-C."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import jaxmdp as jm
from tests import reference, sparse_models

ENDLESS = """
import signal, sys
import jax, jaxmdp as jm
jax.config.update("jax_enable_x64", True)
signal.signal(signal.SIGINT, signal.default_int_handler)
cycle = jm.MRP([[0, 1], [1, 0]], [0, 1], [1 - 1e-9] * int(sys.argv[1]))
options = dict(solver=jm.Iterative(), strict=False, progress=sys.argv[2] == "True")
jm.evaluate(cycle, max_steps=1, **options)
print(flush=True)
jm.evaluate(cycle, max_steps=2**31, **options)
"""


@pytest.mark.slow_except("gpu")
def test_progress_shows_the_bound_and_changes_no_answer(rng, mapping, capsys):
    lists = sparse_models.garnet(rng, 41, 3, 4)
    solution = jm.solve(lists.mdp([0.5, 0.9]), progress=True)
    reference.assert_certified(
        solution, reference.optimal_values(lists.dense(), lists.rewards, np.array([0.5, 0.9]))
    )
    shown = capsys.readouterr().err
    assert "100%" in shown
    assert f"bound {solution.error_bound.max():.1e}" in shown


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="no SIGINT for another process")
@pytest.mark.parametrize(("members", "progress"), [(1, False), (50_000, False), (1, True)])
def test_ctrl_c_ends_a_solve_that_would_take_hours(members, progress):
    command = [sys.executable, "-c", ENDLESS, str(members), str(progress)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()
