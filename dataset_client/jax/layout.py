"""Where rows live. Tables and batches alike are cut into equal blocks, one for each device of a mesh."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from dataset_client.jax.partitioned import partitioned_input


@dataclass(frozen=True)
class RowLayout:
    """Block i of the rows is on device i of the mesh, in row-major order."""

    mesh: Mesh

    @property
    def axes(self) -> tuple[str, ...]:
        """All axes of the mesh: rows are split over every one."""
        return tuple(self.mesh.axis_names)

    @property
    def num_devices(self) -> int:
        """The number of blocks."""
        return int(self.mesh.size)

    @functools.cached_property
    def num_local_devices(self) -> int:
        """The number of blocks on this host."""
        return len(self.mesh.local_devices)

    @functools.cached_property
    def rows(self) -> NamedSharding:
        """The sharding of an array whose first axis is split."""
        return NamedSharding(self.mesh, PartitionSpec(self.axes))  # type: ignore[no-untyped-call]

    @functools.cached_property
    def replicated(self) -> NamedSharding:
        """The sharding of an array that every device has whole."""
        return NamedSharding(self.mesh, PartitionSpec())  # type: ignore[no-untyped-call]

    def padded(self, rows: int) -> int:
        """Returns `rows`, rounded up so that the devices divide it."""
        return -(-rows // self.num_devices) * self.num_devices

    def put(self, blocks: NDArray[Any]) -> jax.Array:
        """Joins `blocks[i]`, for this host's device i, with the same-shaped blocks of the other hosts."""
        shape = (self.num_devices * blocks.shape[1], *blocks.shape[2:])
        return partitioned_input(list(blocks), mesh=self.mesh, global_shape=shape)

    def local_rows(self, array: jax.Array) -> NDArray[Any]:
        """Returns a copy of the rows of a global array that fall to this host's devices."""
        shards = jax.device_put(array, self.rows).addressable_shards
        return np.concatenate([shard.data for shard in sorted(shards, key=lambda s: s.index[0].start or 0)])

    def all_gather(self, values: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns, for each device, the `values` of its host. It goes over the devices' own links."""
        if self.num_local_devices == self.num_devices:
            return np.tile(values, (self.num_devices, 1))
        blocks = self.put(np.tile(values, (self.num_local_devices, 1, 1)))
        return np.asarray(jax.device_put(blocks, self.replicated))
