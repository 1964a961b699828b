"""Takes the id columns of every host's batch to the devices, in a shape that all hosts agree on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from dataset_client.jax.hosts import HostGroup, require_equal
from dataset_client.jax.layout import RowLayout
from dataset_client.tpu.embedding_config import EmbeddingConfig
from dataset_client.tpu.ids import FlatIds, capacity_for, flatten_ids
from dataset_core.compute.batches import VALID


@dataclass(frozen=True, eq=False)
class PreparedIds:
    """The checked ids of one global batch, on the devices. `EmbeddingTables.prepare` makes it."""

    config: EmbeddingConfig
    batch_size: int
    packed: Mapping[str, jax.Array]


def prepare_ids(batch: Mapping[str, Any], config: EmbeddingConfig, layout: RowLayout, hosts: HostGroup) -> PreparedIds:
    """Checks and packs this host's ids. A bad batch on one host raises on all, so none is left waiting."""
    error: Exception | None = None
    flat: dict[str, FlatIds] = {}
    # Examples on a device (0 after an error), then the most ids on a device for each feature.
    sizes = np.zeros(1 + len(config.features), np.int32)
    try:
        flat = _flatten(batch, config, layout)
        sizes[0] = flat[config.features[0].name].lengths.shape[1]
        sizes[1:] = [ids.most_on_a_device for ids in flat.values()]
    except (ValueError, TypeError) as caught:
        error = caught

    everyone = layout.all_gather(sizes)
    examples = everyone[:, 0]
    if examples.min() == 0 or examples.min() != examples.max():
        # Only a failure costs a trip to the dispatcher, which carries the reasons and the hosts' names.
        require_equal(
            "the batch",
            hosts.exchange("embedding lookup", {"the number of rows on a device": int(sizes[0])}, error),
            'Use batch(n, remainder="pad") or "drop", with the same n on all hosts.',
        )
    packed = {
        name: layout.put(ids.pack(capacity_for(int(most))))
        for (name, ids), most in zip(flat.items(), everyone[:, 1:].max(axis=0), strict=True)
    }
    return PreparedIds(config, int(sizes[0]) * layout.num_devices, packed)


def _flatten(batch: Mapping[str, Any], config: EmbeddingConfig, layout: RowLayout) -> dict[str, FlatIds]:
    if not isinstance(batch, Mapping):
        raise TypeError(f"A batch must be a dict of columns, got {type(batch).__name__}.")
    if missing := [feature.name for feature in config.features if feature.name not in batch]:
        raise ValueError(
            f"The batch has the columns {list(batch)}, but no ids for the features {missing}. "
            "Name each FeatureConfig after its column."
        )
    # All columns are fetched before any is checked: fetching one may be a collective that no host can skip.
    valid = _on_host(batch[VALID], layout) if VALID in batch else None
    columns = {feature: _on_host(batch[feature.name], layout) for feature in config.features}
    flat = {
        feature.name: flatten_ids(
            column, valid, feature, config.table(table_name=feature.table), layout.num_local_devices
        )
        for feature, column in columns.items()
    }
    rows = {name: ids.lengths.size for name, ids in flat.items()}
    if len(set(rows.values())) > 1:
        raise ValueError(f"The id columns have different numbers of rows: {rows}. Pass columns of one batch.")
    return flat


def _on_host(column: Any, layout: RowLayout) -> NDArray[Any]:
    """Returns this host's rows: a `jax.Array` that spans hosts holds everyone's."""
    if isinstance(column, jax.Array) and not column.is_fully_addressable:
        return layout.local_rows(column)
    if isinstance(column, list | tuple) and column and np.ndim(column[0]):
        return np.fromiter(column, object, len(column))
    return np.asarray(column)
