"""One table's entry in a checkpoint: global arrays in which row i is id i, whatever the mesh."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dataset_client.tpu.embedding_config import TableConfig
from dataset_client.tpu.kernels import Slots
from dataset_client.tpu.layout import RowLayout
from dataset_client.tpu.shards import place_slot

# Accumulators are zero between steps.
_SAVED_SLOTS = ("parameters", "v", "m")


def saved_table(table: TableConfig, slots: Slots, copy: bool) -> dict[str, Any]:
    """Returns the entry. It records the vocabulary size, which the padded arrays do not show."""
    arrays = {name: getattr(slots, name) for name in _SAVED_SLOTS}
    return {"vocabulary_size": table.vocabulary_size, **(jax.tree.map(jnp.copy, arrays) if copy else arrays)}


def check_saved_table(table: TableConfig, saved: Mapping[str, Any]) -> None:
    """Raises ValueError unless `saved` is the entry of a table of this size."""
    where = f"The saved table {table.name!r}"
    remedy = "Restore with the config that saved it."
    if missing := [key for key in ("vocabulary_size", *_SAVED_SLOTS) if key not in saved]:
        raise ValueError(f"{where} lacks {missing}. Pass all of what state_dict returned.")
    if int(saved["vocabulary_size"]) != table.vocabulary_size:
        raise ValueError(
            f"{where} has vocabulary_size {saved['vocabulary_size']}, not {table.vocabulary_size}. {remedy}"
        )
    for name in _SAVED_SLOTS:
        shape = np.shape(saved[name])
        if shape[1:] != (table.dimension,) or shape[0] < table.vocabulary_size:
            raise ValueError(
                f"{where} has {name} of shape {shape}, but needs at least {table.vocabulary_size} rows of "
                f"dimension {table.dimension}. {remedy}"
            )


def restored_table(layout: RowLayout, table: TableConfig, saved: Mapping[str, Any]) -> Slots:
    """Returns new slots with this layout's padding. They share no memory with `saved`."""
    w, v, m = (_restored_slot(layout, table, saved[name]) for name in _SAVED_SLOTS)
    return Slots(w, v, m, jnp.zeros_like(w, device=layout.rows))


def _restored_slot(layout: RowLayout, table: TableConfig, saved: Any) -> jax.Array:
    if isinstance(saved, jax.Array) and saved.shape[0] == layout.padded(table.vocabulary_size):
        return jnp.array(jax.device_put(saved, layout.rows), jnp.float32, copy=True)
    if isinstance(saved, jax.Array) and not (saved.is_fully_addressable or saved.is_fully_replicated):
        raise ValueError(
            f"The saved table {table.name!r} is sharded over hosts with {saved.shape[0]} rows, but this mesh "
            f"holds {layout.padded(table.vocabulary_size)}. Restore into the shapes of state_dict(), which "
            "in Orbax takes strict=False."
        )
    return place_slot(layout, table, [range(table.vocabulary_size)], [np.asarray(saved)])
