"""Embedding tables whose rows are spread over the devices of all hosts.

Invariants:
- All hosts make the same calls in the same order.
- A row's accumulator is zero unless its id is in `_touched`. That list, not the value, says which rows
  `apply` updates: Yogi moves a row even when its gradients sum to zero.
- Steps change `_arrays` in place, so callers get copies unless they ask otherwise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from numpy.typing import ArrayLike

from dataset_client.jax.arguments import check_int
from dataset_client.jax.hosts import HostGroup, require_equal
from dataset_client.jax.layout import RowLayout
from dataset_client.tpu import kernels
from dataset_client.tpu.checkpoint import check_saved_table, restored_table, saved_table
from dataset_client.tpu.embedding_config import EmbeddingConfig
from dataset_client.tpu.prepared import PreparedIds, prepare_ids
from dataset_client.tpu.shards import YogiParameters, place_shards, read_shard, shard_ids
from dataset_core.errors import CheckpointError


class EmbeddingTables:
    """Row-sharded tables trained by lazy Proximal Yogi. `configure_embeddings` makes them.

    Example:
        tables = configure_embeddings(EmbeddingConfig([TableConfig("item", 1_000_000, 32)]))
        for batch in dataset:
            ids = tables.prepare(batch)
            gradients = jax.grad(loss)(tables.lookup(ids))
            tables.accumulate(ids, gradients)
            tables.apply()

    Attributes:
        config: The tables and features.
        step: How many times `apply` has run, on which bias correction depends.
    """

    def __init__(
        self, config: EmbeddingConfig, layout: RowLayout, arrays: Mapping[str, jax.Array], hosts: HostGroup
    ) -> None:
        self.config = config
        self.step = 0
        self._layout = layout
        self._hosts = hosts
        self._arrays = dict(arrays)
        self._touched: dict[str, list[jax.Array]] = {}

    @property
    def mesh(self) -> Mesh:
        """The devices that hold the tables."""
        return self._layout.mesh

    @property
    def sharding(self) -> NamedSharding:
        """The layout of activations, which suits the batch's other columns too."""
        return self._layout.rows

    def activation_spec(self, global_batch_size: int) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes that `lookup` gives, for `compile_step`."""
        rows = check_int("global_batch_size", global_batch_size, 1)
        return {
            feature.name: jax.ShapeDtypeStruct(  # type: ignore[no-untyped-call]
                (rows, self.config.table(table_name=feature.table).dimension),
                jnp.float32,
                sharding=self.sharding,
            )
            for feature in self.config.features
        }

    def prepare(self, batch: Mapping[str, Any] | PreparedIds) -> PreparedIds:
        """Checks a batch's ids and puts them on the devices, once for both `lookup` and `accumulate`.

        Args:
            batch: A column for each feature: integers of shape [rows] or [rows, ids], or an object array of
                integer arrays. NumPy columns hold this host's rows, and a `jax.Array` that spans hosts holds
                the global batch. Rows whose `_valid` is false have no ids. Other columns are ignored.

        Raises:
            ValueError: An id is out of range. The other hosts raise `HostFailedError` with the same text.
        """
        if not isinstance(batch, PreparedIds):
            return prepare_ids(batch, self.config, self._layout, self._hosts)
        if batch.config is not self.config:
            self.config.require_same(batch.config, "of these tables, so the ids are another model's")
        return batch

    def lookup(self, batch: Mapping[str, Any] | PreparedIds) -> dict[str, jax.Array]:
        """Returns each feature's activations, float32 [global batch size, dimension]."""
        ids = self.prepare(batch)
        return {
            feature.name: kernels.lookup(
                self._layout,
                feature.combiner == "mean",
                ids.batch_size,
                self._arrays[feature.table],
                ids.packed[feature.name],
            )
            for feature in self.config.features
        }

    def accumulate(self, batch: Mapping[str, Any] | PreparedIds, gradients: Mapping[str, ArrayLike]) -> None:
        """Adds the gradients of the loss with respect to `lookup(batch)` to the rows' accumulators.

        It may be called several times before `apply`. A feature left out of `gradients` is not trained.
        """
        ids = self.prepare(batch)
        expected = self.activation_spec(ids.batch_size)
        if not isinstance(gradients, Mapping):
            raise TypeError(f"gradients must be a dict like lookup's, got {type(gradients).__name__}.")
        for name, gradient in gradients.items():
            if name not in expected:
                raise ValueError(f"Got gradients for {name!r}, but the features are {list(expected)}.")
            if np.shape(gradient) != expected[name].shape:
                raise ValueError(
                    f"The gradients of {name!r} have shape {np.shape(gradient)}, not {expected[name].shape}. "
                    "Differentiate with respect to what lookup returned for this batch."
                )
        for feature in self.config.features:
            if feature.name in gradients:
                packed = ids.packed[feature.name]
                self._arrays[feature.table] = kernels.accumulate(
                    self._layout,
                    feature.combiner == "mean",
                    self._arrays[feature.table],
                    packed,
                    jax.device_put(_as_array(gradients[feature.name]), self.sharding),
                )
                self._touched.setdefault(feature.table, []).append(packed)

    def apply(self, learning_rate: float | None = None) -> None:
        """Ends a step: updates each row that was accumulated to, once, and clears its accumulator.

        Args:
            learning_rate: This step's rate for all tables, before bias correction; by default their own.
        """
        for table in self.config.tables:
            if table.name in self._touched:
                scheduled = table.optimizer
                if learning_rate is not None:
                    scheduled = replace(scheduled, learning_rate=float(learning_rate))
                self._arrays[table.name] = kernels.apply(
                    self._layout,
                    table.optimizer,
                    self._arrays[table.name],
                    self._touched.pop(table.name),
                    scheduled.rate(self.step + 1),
                )
        self.step += 1

    def retrieve_proximal_yogi_parameters(
        self,
        num_shards: int,
        shard_id: int,
        table_id: int = -1,
        table_name: str = "",
        config: EmbeddingConfig | None = None,
    ) -> YogiParameters:
        """Returns a copy of one shard of a table: `parameters, v, m, gradient_accumulators`.

        All hosts call it together, with the same table and `num_shards`; each may ask for any shard.

        Args:
            num_shards: How many shards the rows are split into; in TensorFlow, the number of hosts.
            shard_id: The shard to return.
            table_id: The table's position in the config.
            table_name: In place of `table_id`, its name.
            config: If given, it must equal the tables' own.
        """
        step = "retrieve_proximal_yogi_parameters"
        with self._hosts.reporting(step):
            if config is not None:
                self.config.require_same(config, "that the tables were made from")
            table = self.config.table(table_id, table_name)
            ids = shard_ids(table, num_shards, shard_id, self.config.row_split)
        # A collective has no deadline, so first make sure that every host has come for the same one.
        requests = self._hosts.exchange(step, {"the table": table.name, "num_shards": int(num_shards)})
        require_equal("what to retrieve", requests, "Only shard_id may differ.")
        longest = len(shard_ids(table, num_shards, 0, self.config.row_split))
        return read_shard(self._layout, self._arrays[table.name], ids, longest)

    def load(
        self, shards: Sequence[Sequence[ArrayLike]], table_id: int = -1, table_name: str = "", *, step: int
    ) -> None:
        """Replaces a table with retrieved shards, however many hosts they came from.

        Args:
            shards: All shards, in order, on every host. They may be memory-mapped. Rows whose accumulators
                are not zero are updated by the next `apply`.
            table_id: The table's position in the config.
            table_name: In place of `table_id`, its name.
            step: The `step` of the tables that the shards came from.
        """
        table = self.config.table(table_id, table_name)
        step = check_int("step", step, 0)
        self._arrays[table.name], touched = place_shards(self._layout, table, shards, self.config.row_split)
        self._touched.pop(table.name, None)
        if touched:
            self._touched[table.name] = touched
        self.step = step

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """Returns the step and all tables as a pytree of global arrays, for Orbax to save or restore into.

        Row i is id i on any mesh; only the padding after the last row depends on the number of devices.

        Args:
            copy: If false, no device memory is used, but the next `accumulate` deletes the arrays.
        """
        if self._touched:
            raise CheckpointError(
                f"The tables {list(self._touched)} have gradients that a checkpoint would lose. "
                "Call apply() before state_dict()."
            )
        arrays = jax.tree.map(jnp.copy, self._arrays) if copy else self._arrays
        tables = {table.name: saved_table(table, arrays[table.name]) for table in self.config.tables}
        return {"step": self.step, "tables": tables}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a `state_dict` of any number of hosts, held in NumPy arrays or in arrays on this mesh."""
        names = [table.name for table in self.config.tables]
        if set(state) != {"step", "tables"} or set(state["tables"]) != set(names):
            raise CheckpointError(
                f"Expected the state_dict of the tables {names}, got the keys {list(state)} and the tables "
                f"{list(state.get('tables', ()))}. Restore with the config that saved it."
            )
        step = check_int("The saved step", int(state["step"]), 0)
        for table in self.config.tables:
            check_saved_table(self._layout, table, state["tables"][table.name])
        for table in self.config.tables:
            self._arrays[table.name] = restored_table(self._layout, table, state["tables"][table.name])
        self._touched.clear()
        self.step = step


def _as_array(value: ArrayLike) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value, np.float32)
