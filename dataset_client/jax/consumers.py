"""Which rows of a global batch each host needs, and so which consumer of the dataset it is."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, Self

import jax
from jax.sharding import NamedSharding, Sharding


@dataclass(frozen=True)
class HostShare:
    """The global batch is cut into equal cells, and a consumer's batch fills some of them, in order.

    Attributes:
        index: This host's consumer index. Hosts whose devices hold the same rows have the same one.
        count: The number of consumers.
        cells: The cells that this host's devices hold.
    """

    index: int
    count: int
    cells: tuple[int, ...]

    @classmethod
    def of(cls, shardings: Iterable[Sharding]) -> Self:
        """Returns this host's share of a batch whose columns have these shardings."""
        shardings = set(shardings)
        size = math.lcm(*(sharding.num_devices for sharding in shardings))
        held: dict[int, set[int]] = {}
        for sharding in shardings:
            if not sharding.addressable_devices:
                raise ValueError(f"Host {jax.process_index()} has no device in {sharding}. Feed only hosts that do.")
            rank = max(1, len(sharding.spec)) if isinstance(sharding, NamedSharding) else 1
            indexes: Mapping[Any, tuple[slice, ...]] = sharding.devices_indices_map((size,) * rank)
            for device, index in indexes.items():
                held.setdefault(device.process_index, set()).update(range(size)[index[0]])
        return cls.among(held, jax.process_index())

    @classmethod
    def among(cls, held: Mapping[int, Set[int]], host: int) -> Self:
        """Returns the share of `host`, given the cells that each host holds."""
        shares = sorted({tuple(sorted(cells)) for cells in held.values()})
        size = len(set().union(*shares))
        if any(len(share) * len(shares) != size for share in shares):
            listed = "; ".join(f"host {index} has {sorted(cells)}" for index, cells in sorted(held.items()))
            raise ValueError(
                f"Hosts must hold equal numbers of rows, and any two the same rows or none in common. Of {size} "
                f"equal parts of the batch, {listed}. Order the mesh's devices by host."
            )
        own = tuple(sorted(held[host]))
        return cls(shares.index(own), len(shares), own)

    def local_start(self, global_start: int, global_rows: int) -> int:
        """Returns where in this host's batch a device's first row is."""
        cells = len(self.cells) * self.count
        return self.cells.index(global_start * cells // global_rows) * global_rows // cells
