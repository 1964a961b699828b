"""The steps that bring embedding tables up on all hosts: plan, memory, collate, host, connect."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dataset_client.jax.arguments import check_int, check_type
from dataset_client.jax.errors import EmbeddingMemoryError
from dataset_client.jax.hosts import HostGroup, require_equal, runtime_address
from dataset_client.jax.layout import RowLayout
from dataset_client.tpu import kernels
from dataset_client.tpu.embedding_config import EmbeddingConfig
from dataset_client.tpu.tables import EmbeddingTables

_COLLATE = "embedding planning"
_CONNECT = "embedding allocation"


@dataclass(frozen=True)
class CommonConfig:
    """The plan. Every host derives the same one from the same config and mesh.

    Attributes:
        config: What was planned.
        mesh: The devices; each holds an equal block of every table.
        rows_per_device: The size of that block, by `table_id`.
        bytes_per_device: What all blocks take, with their optimizer state and accumulators.
    """

    config: EmbeddingConfig
    mesh: Mesh
    rows_per_device: tuple[int, ...]
    bytes_per_device: int

    def settings(self) -> dict[str, Any]:
        """Returns what the hosts must agree on."""
        return {
            **self.config.settings(),
            "the shape of the mesh": list(self.mesh.devices.shape),
            "the order of the devices": [device.id for device in self.mesh.devices.flat],
        }


@dataclass(frozen=True)
class HostMemory:
    """One host's room for a plan: the bytes on its fullest device, or None if there is no known limit."""

    plan: CommonConfig
    available_bytes: int | None


@dataclass(frozen=True)
class MemoryConfig:
    """The proof that all hosts have one plan and room for it, with their free bytes in index order."""

    plan: CommonConfig
    hosts: HostGroup
    available_bytes: tuple[int | None, ...]


@dataclass(frozen=True)
class NetworkConfig:
    """A host whose shards are allocated.

    Attributes:
        host: Its name.
        index: Its JAX process index.
        address: The address at which it joined the JAX runtime, or None for a single process.
    """

    host: str
    index: int
    address: str | None
    _memory: MemoryConfig = field(repr=False, compare=False)
    _arrays: dict[str, jax.Array] = field(repr=False, compare=False)


def plan_embeddings(config: EmbeddingConfig, mesh: Mesh | None = None) -> CommonConfig:
    """Lays the tables out on `mesh`: by default all devices, on one axis named "data". Allocates nothing."""
    check_type("config", config, EmbeddingConfig, "EmbeddingConfig(...)")
    if mesh is None:
        mesh = Mesh(np.array(sorted(jax.devices(), key=lambda device: device.process_index)), ("data",))
    check_type("mesh", mesh, Mesh, "jax.make_mesh(...)")
    counts = Counter(device.process_index for device in mesh.devices.flat)
    if len(counts) != jax.process_count() or len(set(counts.values())) > 1:
        raise ValueError(
            f"The mesh has these numbers of devices by host: {dict(counts)}. Build it from the same number "
            f"on each of the {jax.process_count()} hosts."
        )
    layout = RowLayout(mesh)
    rows = tuple(layout.padded(table.vocabulary_size) // layout.num_devices for table in config.tables)
    values = sum(count * table.dimension for count, table in zip(rows, config.tables, strict=True))
    return CommonConfig(config, mesh, rows, values * kernels.SLOTS * np.dtype(np.float32).itemsize)


def configure_embedding_memory(common_config: CommonConfig, memory_budget_bytes: int | None = None) -> HostMemory:
    """Finds this host's room on each device: the least of the budget and what the devices report as free."""
    check_type("common_config", common_config, CommonConfig, "plan_embeddings(config)")
    limits = [] if memory_budget_bytes is None else [check_int("memory_budget_bytes", memory_budget_bytes, 1)]
    for device in common_config.mesh.local_devices:
        stats = device.memory_stats() or {}
        if "bytes_limit" in stats:
            limits.append(stats["bytes_limit"] - stats.get("bytes_in_use", 0))
    return HostMemory(common_config, min(limits, default=None))


def collate_embedding_memory(memory: HostMemory, hosts: HostGroup | None = None) -> MemoryConfig:
    """Meets the other hosts. All fail if one is missing, claimed twice, has another plan or lacks room."""
    check_type("memory", memory, HostMemory, "configure_embedding_memory(common_config)")
    hosts = hosts or HostGroup()
    plan = memory.plan
    reports = hosts.exchange(_COLLATE, {"plan": plan.settings(), "available": memory.available_bytes})
    require_equal(
        "the embedding tables",
        {label: report["plan"] for label, report in reports.items()},
        "Use the same EmbeddingConfig and mesh on all hosts.",
    )
    available = {label: report["available"] for label, report in reports.items()}
    short = [
        f"{label} has {room:,}"
        for label, room in available.items()
        if room is not None and room < plan.bytes_per_device
    ]
    if short:
        raise EmbeddingMemoryError(
            f"The embedding tables need {plan.bytes_per_device:,} bytes on each device, but "
            f"{', '.join(short)}. Use more devices, smaller tables or a larger memory_budget_bytes."
        )
    return MemoryConfig(plan, hosts, tuple(available.values()))


def configure_embedding_host(
    common_config: CommonConfig, memory_config: MemoryConfig, config: EmbeddingConfig
) -> NetworkConfig:
    """Allocates and initialises this host's shards, and returns its network config. It opens no port.

    Args:
        common_config: The result of `plan_embeddings`.
        memory_config: The result of `collate_embedding_memory`: all hosts' memory, not this host's.
        config: The config that was planned.
    """
    check_type("common_config", common_config, CommonConfig, "plan_embeddings(config)")
    check_type("memory_config", memory_config, MemoryConfig, "collate_embedding_memory(memory)")
    common_config.config.require_same(config, "that common_config was planned for")
    if memory_config.plan != common_config:
        raise ValueError("memory_config is for another plan than common_config. Collate this plan's memory.")
    hosts = memory_config.hosts
    if (hosts.index, hosts.size) != (jax.process_index(), jax.process_count()):
        raise ValueError(
            f"This is host {hosts.index} of {hosts.size} in the HostGroup, but JAX process "
            f"{jax.process_index()} of {jax.process_count()}. Call jax.distributed.initialize first."
        )
    layout = RowLayout(common_config.mesh)
    arrays = {table.name: kernels.allocate(layout, table, config.seed) for table in config.tables}
    jax.block_until_ready(arrays)  # type: ignore[no-untyped-call]
    return NetworkConfig(hosts.host, hosts.index, runtime_address(), memory_config, arrays)


def connect_embedding_hosts(network_config: NetworkConfig) -> EmbeddingTables:
    """Waits until every host has allocated its shards, and hands this host's to the tables."""
    check_type("network_config", network_config, NetworkConfig, "configure_embedding_host(...)")
    if not network_config._arrays:
        raise ValueError(f"{network_config} is already connected. Keep the tables that the first call returned.")
    plan, hosts = network_config._memory.plan, network_config._memory.hosts
    hosts.exchange(_CONNECT, network_config.address)
    tables = EmbeddingTables(plan.config, RowLayout(plan.mesh), network_config._arrays, hosts)
    network_config._arrays.clear()
    return tables


def configure_embeddings(
    config: EmbeddingConfig,
    mesh: Mesh | None = None,
    *,
    memory_budget_bytes: int | None = None,
    hosts: HostGroup | None = None,
) -> EmbeddingTables:
    """Takes all the steps in order and returns the tables. All hosts call it, and fail if one does."""
    hosts = hosts or HostGroup()
    with hosts.reporting(_COLLATE):
        plan = plan_embeddings(config, mesh)
        memory = configure_embedding_memory(plan, memory_budget_bytes)
    merged = collate_embedding_memory(memory, hosts)
    with hosts.reporting(_CONNECT):
        network = configure_embedding_host(plan, merged, config)
    return connect_embedding_hosts(network)
