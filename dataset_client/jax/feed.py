"""Batches as global `jax.Array`s, put on the devices ahead of the step."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, Sharding
from numpy.typing import NDArray

from dataset_client.dataset import DataServiceDataset
from dataset_client.feeds.feed import PREFETCH, Feed, Source, check_source, open_dataset
from dataset_client.jax.consumers import HostShare
from dataset_client.jax.dtypes import narrow_for_jax
from dataset_client.jax.hosts import runtime_address
from dataset_client.jax.layout import RowLayout
from dataset_client.jax.specs import BatchSharding, batch_spec
from dataset_core import checks
from dataset_core.compute.batches import VALID
from dataset_core.pipeline.building import Pipeline


class DeviceFeed(Feed[Any]):
    """Yields each global batch as a dict of `jax.Array`, all of one shape. Every host makes one, alike.

    Example:
        feed = DeviceFeed(pipeline.batch(global_size=4096), NamedSharding(mesh, PartitionSpec("data")))
        for batch in feed:
            params = step(params, batch)

    Args:
        source: A pipeline, whose last batch is padded, with the mask `_valid`, unless it is dropped. Or a
            dataset of fixed shapes, whose consumer is the one that the sharding makes this host.
        sharding: One for all columns, or a dict with one for each. By default rows are split over all devices.
        columns: The columns that go to the devices, besides `_valid`; by default all but `host_columns`.
        host_columns: Columns that stay on this host, such as ragged ids for `EmbeddingTables.prepare`. With
            these the feed yields pairs: the batch, and this host's rows of them and of `_valid` in NumPy.
        prefetch: How many batches wait on the devices. With 0 nothing runs in the background.
        **options: With a pipeline, those of `distribute`, such as `service`.

    Attributes:
        element_spec: A `jax.ShapeDtypeStruct`, with its sharding, for each column of the global batch.
        consumer_index: Which share of the rows this host reads. Hosts that hold the same rows have the same.
        num_consumers: The number of different shares.
    """

    def __init__(
        self,
        source: Source,
        sharding: BatchSharding = None,
        *,
        columns: Sequence[str] | None = None,
        host_columns: Sequence[str] = (),
        prefetch: int = PREFETCH,
        **options: Any,
    ) -> None:
        if {"consumer_index", "num_consumers"} & set(options):
            raise TypeError("consumer_index and num_consumers follow from the sharding. Leave them out.")
        check_source(source, options)
        on_host = checks.names("host_columns", host_columns)
        if sharding is None:
            sharding = RowLayout(Mesh(np.array(jax.devices()), ("data",))).rows
        share = HostShare.of(_shardings(sharding))
        self.consumer_index, self.num_consumers = share.index, share.count

        dataset = open_dataset(_padded(source), share.index, share.count, runtime_address() or "jax", **options)
        with contextlib.ExitStack() as undo:
            if dataset is not source:
                undo.callback(dataset.close)
            _check_consumer(dataset, share)
            on_devices, on_host = _divide(list(dataset.element_spec), columns, on_host)
            self.element_spec = batch_spec(dataset, sharding, columns=on_devices)
            convert = functools.partial(_convert, self.element_spec, share, on_host)
            super().__init__(dataset, convert, prefetch, owned=dataset is not source)
            undo.pop_all()


def _shardings(sharding: object) -> list[Sharding]:
    if isinstance(sharding, Mapping) and sharding:
        return [each for child in sharding.values() for each in _shardings(child)]
    if not isinstance(sharding, Sharding):
        raise TypeError(
            f"sharding must be a sharding or a dict of them, got {sharding!r}. "
            'Pass, for example, NamedSharding(mesh, PartitionSpec("data")).'
        )
    return [sharding]


def _padded(source: Source) -> Source:
    if not isinstance(source, Pipeline):
        return source
    batching = source.plan.batching
    if batching is None:
        raise ValueError(f"A feed needs batches, and {source!r} has none. End it with batch(global_size=n).")
    if batching.remainder != "keep":
        return source
    return Pipeline(replace(source.plan, batching=replace(batching, remainder="pad")))


def _check_consumer(dataset: DataServiceDataset, share: HostShare) -> None:
    if (dataset.consumer_index or 0, dataset.num_consumers or 1) != (share.index, share.count):
        raise ValueError(
            f"The dataset has consumer_index={dataset.consumer_index} and num_consumers={dataset.num_consumers}, "
            f"but the sharding makes host {jax.process_index()} consumer {share.index} of {share.count}. "
            "Make the dataset with those, or pass its pipeline."
        )


def _divide(
    names: list[str], columns: Sequence[str] | None, on_host: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the columns for the devices and those for the host, each with the mask."""
    if unknown := [name for name in on_host if name not in names]:
        raise ValueError(f"The dataset has no columns {unknown} for host_columns. Choose from {names}.")
    on_devices = [name for name in names if name not in on_host] if columns is None else columns
    mask = (VALID,) if VALID in names else ()
    return checks.names("columns", on_devices) + mask, on_host and on_host + mask


def _convert(spec: Mapping[str, Any], share: HostShare, on_host: tuple[str, ...], batch: dict[str, Any]) -> Any:
    arrays = _put_struct(spec, share, batch, "")
    # On CPU a device's array may be the NumPy array itself, which the caller is free to write to.
    host = {name: jax.tree.map(np.copy, batch[name]) if name in spec else batch[name] for name in on_host}
    return (arrays, host) if on_host else arrays


def _put_struct(spec: Mapping[str, Any], share: HostShare, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {
        name: _put_struct(child, share, values[name], f"{prefix}{name}.")
        if isinstance(child, Mapping)
        else _put(child, share, narrow_for_jax(values[name], prefix + name))
        for name, child in spec.items()
    }


def _put(spec: Any, share: HostShare, values: NDArray[Any]) -> jax.Array:
    """Gives each of this host's devices its part of `values`. No host waits for another."""

    def piece(index: Any) -> Any:
        rows = range(spec.shape[0])[index[0]]
        start = share.local_start(rows.start, spec.shape[0])
        return values[start : start + len(rows), *index[1:]]

    return jax.make_array_from_callback(spec.shape, spec.sharding, piece)
