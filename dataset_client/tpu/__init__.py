"""TensorFlow's TPU host operations on plain JAX: one code path for TPU, GPU and CPU. See docs/tpu.md."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: install dataset-service with its `jax` extra", name=error.name) from error

from dataset_client.tpu.compilation import compile_step
from dataset_client.tpu.compilation_result import CompilationError, CompilationResult, MemoryUse
from dataset_client.tpu.dtypes import narrow_for_jax
from dataset_client.tpu.embedding_config import EmbeddingConfig, FeatureConfig, TableConfig
from dataset_client.tpu.embedding_setup import (
    CommonConfig,
    HostMemory,
    MemoryConfig,
    NetworkConfig,
    collate_embedding_memory,
    configure_embedding_host,
    configure_embedding_memory,
    configure_embeddings,
    connect_embedding_hosts,
    plan_embeddings,
)
from dataset_client.tpu.errors import (
    EmbeddingMemoryError,
    HostFailedError,
    HostMismatchError,
)
from dataset_client.tpu.feed import DeviceFeed
from dataset_client.tpu.hosts import HostGroup
from dataset_client.tpu.local import local_cluster
from dataset_client.tpu.partitioned import partitioned_input
from dataset_client.tpu.prepared import PreparedIds
from dataset_client.tpu.shards import YogiParameters
from dataset_client.tpu.specs import batch_spec
from dataset_client.tpu.tables import EmbeddingTables
from dataset_client.tpu.yogi import ProximalYogi

__all__ = [
    "CommonConfig",
    "CompilationError",
    "CompilationResult",
    "DeviceFeed",
    "EmbeddingConfig",
    "EmbeddingMemoryError",
    "EmbeddingTables",
    "FeatureConfig",
    "HostFailedError",
    "HostGroup",
    "HostMemory",
    "HostMismatchError",
    "MemoryConfig",
    "MemoryUse",
    "NetworkConfig",
    "PreparedIds",
    "ProximalYogi",
    "TableConfig",
    "YogiParameters",
    "batch_spec",
    "collate_embedding_memory",
    "compile_step",
    "configure_embedding_host",
    "configure_embedding_memory",
    "configure_embeddings",
    "connect_embedding_hosts",
    "local_cluster",
    "narrow_for_jax",
    "partitioned_input",
    "plan_embeddings",
]
