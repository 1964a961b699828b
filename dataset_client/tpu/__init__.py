"""TensorFlow's TPU host operations on plain JAX: one code path for TPU, GPU and CPU. See docs/tpu.md."""

from dataset_client.jax.compilation import compile_step
from dataset_client.jax.compilation_result import CompilationError, CompilationResult, MemoryUse
from dataset_client.jax.dtypes import narrow_for_jax
from dataset_client.jax.errors import (
    EmbeddingMemoryError,
    HostFailedError,
    HostMismatchError,
)
from dataset_client.jax.feed import DeviceFeed
from dataset_client.jax.hosts import HostGroup
from dataset_client.jax.local import local_cluster
from dataset_client.jax.partitioned import partitioned_input
from dataset_client.jax.specs import batch_spec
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
from dataset_client.tpu.prepared import PreparedIds
from dataset_client.tpu.shards import YogiParameters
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
