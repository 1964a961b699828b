"""One table's entry in a checkpoint: a global array in which row i is id i, whatever the mesh."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dataset_client.jax.layout import RowLayout
from dataset_client.tpu.embedding_config import TableConfig
from dataset_client.tpu.kernels import SLOTS
from dataset_client.tpu.shards import place_rows
from dataset_core.errors import CheckpointError


def saved_table(table: TableConfig, rows: jax.Array) -> dict[str, Any]:
    """Returns the entry. It records the vocabulary size, which the padded array does not show."""
    return {"vocabulary_size": table.vocabulary_size, "rows": rows}


def check_saved_table(layout: RowLayout, table: TableConfig, saved: Mapping[str, Any]) -> None:
    """Raises CheckpointError unless `saved` is the entry of a table of this size, and can be restored."""
    where = f"The saved table {table.name!r}"
    remedy = "Restore with the config that saved it."
    if missing := [key for key in ("vocabulary_size", "rows") if key not in saved]:
        raise CheckpointError(f"{where} lacks {missing}. Pass all of what state_dict returned.")
    if int(saved["vocabulary_size"]) != table.vocabulary_size:
        raise CheckpointError(
            f"{where} has vocabulary_size {saved['vocabulary_size']}, not {table.vocabulary_size}. {remedy}"
        )
    rows = saved["rows"]
    shape, padded = np.shape(rows), layout.padded(table.vocabulary_size)
    if shape[1:] != (SLOTS * table.dimension,) or shape[0] < table.vocabulary_size:
        raise CheckpointError(
            f"{where} has shape {shape}, but needs {table.vocabulary_size} or more rows of "
            f"{SLOTS} x {table.dimension} values. {remedy}"
        )
    readable = not isinstance(rows, jax.Array) or rows.is_fully_addressable or rows.is_fully_replicated
    if not readable and shape[0] != padded:
        raise CheckpointError(
            f"{where} is sharded over hosts with {shape[0]} rows, but this mesh holds {padded}. "
            "Restore into the shapes of state_dict(), which in Orbax takes strict=False."
        )


def restored_table(layout: RowLayout, table: TableConfig, saved: Mapping[str, Any]) -> jax.Array:
    """Returns a table with this layout's padding. It shares no memory with `saved`."""
    rows = saved["rows"]
    if isinstance(rows, jax.Array) and len(rows) == layout.padded(table.vocabulary_size):
        return jnp.array(jax.device_put(rows, layout.rows), jnp.float32, copy=True)
    return place_rows(layout, table, [range(table.vocabulary_size)], [[np.asarray(rows)]])
