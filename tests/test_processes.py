"""Sweeps in real processes: killed, side by side, and as two hosts on loopback."""

import os
import pathlib
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.sweep_job import REWARDS
from tests.test_sweeps import contents

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(tmp_path):
    jobs = []

    def start(*args):
        output = tmp_path / f"{len(jobs)}.npy"
        command = [sys.executable, "-m", "tests.sweep_job", tmp_path / "store", output, *args]
        direct = {name: x for name, x in os.environ.items() if "proxy" not in name.lower()}
        root = pathlib.Path(__file__).parents[1]
        jobs.append(subprocess.Popen(list(map(str, command)), cwd=root, env=direct))
        return jobs[-1], output

    yield start
    for job in jobs:
        job.kill()
        job.wait()


def assert_finished(*started):
    for job, output in started:
        assert job.wait(300) == 0
        assert_allclose(np.load(output), 4 * REWARDS, rtol=1e-9)


def test_a_killed_job_is_finished_on_other_devices_by_two_at_once(launch, tmp_path):
    store, kept = tmp_path / "store", {}
    for devices in 1, 3:
        job, _ = launch(devices)
        while job.poll() is None and len(list(store.glob("chunk*"))) < len(kept) + 3:
            time.sleep(0.002)
        job.kill()
        assert job.wait() < 0
        assert kept.items() < contents(store).items()
        kept = {name: file for name, file in contents(store).items() if name[0] != "."}
    assert len(kept) < 36
    assert_finished(launch(2), launch(1))
    assert kept.items() < contents(store).items()
    assert len(list(store.glob("chunk*"))) == 35


def test_two_hosts_share_a_sweep_and_a_sharded_batch(launch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert_finished(launch(2, port, 0), launch(2, port, 1))
