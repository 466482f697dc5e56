"""How a sweep is cut up and shared out."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmdp.core.machine import device_memory, usable_cores
from jaxmdp.sweeps.computation import Columns, Computation

# A block with this many bytes of intermediate arrays, most of which the compiler never makes, stays
# near a CPU's cache, and still takes far longer than calling it.
_CPU_BLOCK = 2**28
# A stored chunk has up to this many blocks, and bytes of results, so that writing costs little.
_STORED_BLOCKS, _STORED_BYTES = 64, 2**25
_FEWEST_CHUNKS = 16
_EXCHANGED_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Plan:
    """Hosts take chunks in turn. Each thread runs one on every device, a block at a time."""

    count: int
    chunk_size: int
    widest: int
    """The most members that fit in a block."""
    devices: list[Any]
    threads: int

    @classmethod
    def of(
        cls, computation: Computation, stored: bool, chunk_size: int | None, memory_bytes: int
    ) -> "Plan":
        """Fit `memory_bytes` of host memory, the cores and the devices at hand."""
        devices, count = jax.local_devices(), len(computation.members)
        on_cpu = devices[0].platform == "cpu"
        # A second thread prepares an accelerator's next block while it works.
        threads = -(-usable_cores() // len(devices)) if on_cpu else 2
        if on_cpu:
            room = min(_CPU_BLOCK, memory_bytes // (4 * threads * len(devices)))
        else:
            room = (device_memory() or 2**32) // (2 * threads)
        widest = max(room // computation.working_bytes(), 1)
        if chunk_size is None:
            chunks = jax.device_count() * (4 * threads if on_cpu else 1)
            chunks = max(chunks, _FEWEST_CHUNKS) if on_cpu or stored else chunks
            blocks = np.clip(
                _STORED_BYTES // (widest * computation.result_bytes()), 1, _STORED_BLOCKS
            )
            chunk_size = min(widest * (int(blocks) if stored else 1), -(-count // chunks))
        if jax.process_count() > 1:
            chunk_size = int(multihost_utils.broadcast_one_to_all(np.int32(chunk_size)))
        return cls(count, max(min(chunk_size, count), 1), widest, devices, threads)

    @property
    def width(self) -> int:
        """The members in a block."""
        return -(-self.chunk_size // -(-self.chunk_size // self.widest))

    def own_starts(self) -> range:
        """The first member of each of this host's chunks."""
        first, stride = (n * self.chunk_size for n in (jax.process_index(), jax.process_count()))
        return range(first, self.count, stride)

    def length(self, start: int) -> int:
        """The members in a chunk."""
        return min(self.chunk_size, self.count - start)

    def exchange(self, results: Columns) -> None:
        """Fill in the chunks of the other hosts."""
        hosts = jax.process_count()
        if hosts == 1:
            return
        owned = -(-self.count // (hosts * self.chunk_size)) * self.chunk_size
        # As bytes, no dtype is narrowed on the way.
        for table in (x.reshape(self.count, -1).view(np.uint8) for x in results if x.size):
            step = max(_EXCHANGED_BYTES // (hosts * table.shape[1]), 1)
            for first in range(0, owned, step):
                turn, offset = np.divmod(
                    np.arange(first, min(first + step, owned)), self.chunk_size
                )
                members = (turn * hosts + np.arange(hosts)[:, None]) * self.chunk_size + offset
                sent = table.take(members[jax.process_index()], 0, mode="clip")
                exists = members < self.count
                table[members[exists]] = multihost_utils.process_allgather(sent)[exists]
