"""What a trainer imports: pipelines, and datasets that read them from the service."""

from dataset_client.dataset import DataServiceDataset
from dataset_client.embedded import shutdown
from dataset_client.options import CrossTrainerCache, IterationCounter, ShardingPolicy
from dataset_client.registration import delete_dataset, distribute, from_dataset_id, register_dataset
from dataset_core.arrays.types import ArraySpec, BFloat16Type, RaggedTensorType
from dataset_core.errors import (
    AuthenticationError,
    CheckpointError,
    ConflictError,
    DataServiceError,
    DeadlineError,
    ExecutorCrashError,
    LimitError,
    NondeterminismError,
    NotFoundError,
    SchemaError,
    ShippingError,
    SourceError,
    UnavailableError,
    UserFunctionError,
)
from dataset_core.net.security import TLS
from dataset_core.pipeline import Pipeline
from dataset_core.combining import *  # noqa: F403
from dataset_client.snapshots import *  # noqa: F403
from dataset_core.readers import *  # noqa: F403

__all__ = [
    "TLS",
    "ArraySpec",
    "AuthenticationError",
    "BFloat16Type",
    "CheckpointError",
    "ConflictError",
    "CrossTrainerCache",
    "DataServiceDataset",
    "DataServiceError",
    "DeadlineError",
    "ExecutorCrashError",
    "IterationCounter",
    "LimitError",
    "NondeterminismError",
    "NotFoundError",
    "Pipeline",
    "RaggedTensorType",
    "SchemaError",
    "ShardingPolicy",
    "ShippingError",
    "SourceError",
    "UnavailableError",
    "UserFunctionError",
    "delete_dataset",
    "distribute",
    "from_arrow",
    "from_dataset_id",
    "from_numpy",
    "range",
    "read_parquet",
    "register_dataset",
    "shutdown",
]
