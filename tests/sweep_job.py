"""A script for tests of real processes: STORE OUTPUT DEVICES [PORT RANK]."""

import sys
import time

import jax
import numpy as np

import jaxmdp as jm

REWARDS = np.arange(240.0)


def worth(reward):
    # The pause gives a test time to kill the job.
    pause = lambda x: time.sleep(0.05) or x  # noqa: E731
    reward = jax.pure_callback(pause, reward, reward, vmap_method="broadcast_all")
    return jm.solve(jm.MDP([[[1.0]]], reward[None, None], 0.75), jm.ValueIteration()).values[0]


if __name__ == "__main__":
    store, output, devices, *cluster = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", int(devices))
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(address, 2, int(cluster[1]), coordinator_bind_address=address)
        sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
        rewards = jax.make_array_from_callback(
            (8, 1, 1), sharding, REWARDS[:8, None, None].__getitem__
        )
        values = jm.solve(jm.MDP([[[1.0]]], rewards, 0.75), jm.ValueIteration()).values
        assert not values.is_fully_addressable
        for shard in values.addressable_shards:
            np.testing.assert_allclose(shard.data, 4 * REWARDS[:8, None][shard.index])
    # The callback makes a store unverifiable, except between the hosts of one call.
    result = jm.sweep(worth, REWARDS, store=store, chunk_size=7, accept_unverified=not cluster)
    np.save(output, result.outputs)
