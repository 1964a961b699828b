"""The device feed on one host with four devices."""

import gc
import itertools
import json
import threading

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dataset_client as dc
from dataset_client import tpu
from dataset_client.feeds.read_ahead import ReadAhead
from dataset_client.jax import DeviceFeed, compile_step
from dataset_client.jax.consumers import HostShare
from tests.support import DEADLINE, Gate, ids
from tests.tpu.helpers import mesh_of

ROWS = dc.range(50).filter(lambda row: row["id"] % 5).shuffle(seed=0).batch(12)


def fed_ids(batches):
    return ids(jax.device_get(batch) for batch in batches)


def epoch_ids(epoch):
    return ids(ROWS.iterate(epoch=epoch))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_have_one_shape_and_a_mask(service, prefetch):
    with DeviceFeed(ROWS, service=service, prefetch=prefetch) as feed:
        for epoch in range(2):
            batches = list(feed)
            assert fed_ids(batches) == epoch_ids(epoch)
            assert [int(batch["_valid"].sum()) for batch in batches] == [12, 12, 12, 4]
        for shard, rows in zip(
            batches[0]["id"].addressable_shards, np.split(np.array(epoch_ids(1)[:12]), 4), strict=True
        ):
            np.testing.assert_array_equal(shard.data, rows)


def test_a_compiled_step_takes_the_batches(service):
    def widen(batch):
        return {"x": np.outer(batch["id"], [1.0, 2.0]), "name": batch["id"].astype(str), "id": batch["id"]}

    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
    specs = {"x": PartitionSpec("data", "model"), "_valid": PartitionSpec()}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    with dc.distribute(dc.range(10).map_batches(widen).batch(4, "pad"), service) as dataset:
        with DeviceFeed(dataset, shardings, columns=["x"]) as feed:
            step, _ = compile_step(lambda scale, batch: scale * (batch["_valid"] @ batch["x"]), feed, 2.0)
            batches = list(feed)
            assert jax.tree.map(lambda array: array.sharding, batches[0]) == shardings
            assert sum(step(2.0, batch) for batch in batches).tolist() == [90, 180]
        assert ids(dataset) == list(range(10))  # a dataset that was passed in stays open
        assert tpu.batch_spec(dataset, shardings, columns=["x", "_valid"]) == feed.element_spec


def test_host_columns_feed_the_embedding_tables(service):
    rows = dc.range(6).map(lambda row: {"seen": [row["id"]] * (1 + row["id"] % 2), "user": {"age": row["id"]}})
    tables = tpu.configure_embeddings(
        tpu.EmbeddingConfig([tpu.TableConfig("item", 6, 2)], [tpu.FeatureConfig("seen", "item")])
    )
    with DeviceFeed(rows.batch(8), tables.sharding, host_columns=["seen"], service=service) as feed:
        ((batch, host),) = feed
    assert batch["user"]["age"].tolist() == [0, 1, 2, 3, 4, 5, 0, 0]
    table = tables.retrieve_proximal_yogi_parameters(1, 0, 0).parameters
    np.testing.assert_allclose(tables.lookup(host)["seen"][:6], table * [[1], [2], [1], [2], [1], [2]])
    host["_valid"][:] = False
    assert batch["_valid"].sum() == 6


def test_a_state_saved_at_any_step_gives_the_rest(service):
    states, seen = [], []
    with DeviceFeed(ROWS, service=service, prefetch=8) as feed:
        for _ in range(2):
            states.append((feed.state_dict(), len(seen)))
            for batch in feed:
                seen += fed_ids([batch])
                states.append((feed.state_dict(), len(seen)))
    assert feed.state_dict()["epoch"] == 2
    with DeviceFeed(ROWS, NamedSharding(mesh_of(3), PartitionSpec("data")), service=service) as other:
        for state, done in states:
            other.load_state_dict(json.loads(json.dumps(state)))
            assert other.state_dict() == state
            assert fed_ids(batch for _ in range(state["epoch"], 2) for batch in other) == seen[done:]


def test_the_state_ignores_what_was_prefetched(service, monkeypatch):
    converted = threading.Semaphore(0)
    monkeypatch.setattr("dataset_client.feeds.feed.as_columns", lambda batch: converted.release() or batch)
    with DeviceFeed(ROWS, service=service) as feed:
        batches = iter(feed)
        next(batches)
        assert all(converted.acquire(timeout=DEADLINE) for _ in range(3))
        state = feed.state_dict()
        assert state != feed.dataset.state_dict()
        feed.load_state_dict(state)
        with pytest.raises(dc.DataServiceError, match="load_state_dict"):
            next(batches)
        assert fed_ids(feed) == epoch_ids(0)[12:]


def test_reading_ahead_is_bounded():
    taken = threading.Semaphore(0)
    numbers = itertools.count()
    reader = ReadAhead((taken.release() or iter([number]) for number in numbers), 2, lambda: None)
    assert reader.take() == 0
    assert all(taken.acquire(timeout=DEADLINE) for _ in range(3))
    reader.close(StopIteration())
    assert next(numbers) == 3


def test_only_a_first_next_starts_an_epoch_and_ends_the_last(service):
    with DeviceFeed(ROWS, service=service) as feed:
        iter(feed)
        first = iter(feed)
        assert fed_ids([next(first)]) == epoch_ids(0)[:12]
        assert fed_ids(feed) == epoch_ids(1)
        with pytest.raises(dc.DataServiceError, match="a later one was started"):
            next(first)
        feed.set_epoch(7)
        assert fed_ids(feed) == epoch_ids(7)


def test_dropping_an_iterator_ends_a_thread_that_waits_for_workers(cluster):
    gate = Gate()

    def hold_later_blocks(batch):
        if batch["id"][0] > 1_000_000:
            gate.hold()
        return batch

    cluster.worker()
    pipeline = dc.range(4_000_000).map_batches(hold_later_blocks).batch(400_000, "drop")
    try:
        with DeviceFeed(cluster.read(pipeline), prefetch=10) as feed:
            batches = iter(feed)
            next(batches)
            assert gate.reached.wait(DEADLINE)
            (thread,) = (each for each in threading.enumerate() if each.name == "dataset-service-feed")
            del batches
            gc.collect()
            thread.join(DEADLINE)
            assert not thread.is_alive()
    finally:
        gate.open()


def test_an_id_that_would_wrap_is_an_error_after_the_good_batches(service):
    pipeline = dc.from_numpy({"user": np.arange(12) + 2**31 - 8}).batch(4)
    with DeviceFeed(pipeline, service=service) as feed:
        assert len(feed) == 3
        batches = iter(feed)
        assert [int(next(batches)["user"][-1]) for _ in range(2)] == [2**31 - 5, 2**31 - 1]
        state = feed.state_dict()
        for _ in range(2):
            with pytest.raises(ValueError, match=r"'user' holds the int64 value 2147483648.*jax_enable_x64"):
                next(batches)
        assert feed.state_dict() == state


def test_bfloat16_keeps_its_bits(service):
    bits = np.arange(1 << 16, dtype=np.uint16)  # every NaN and both infinities
    pipeline = dc.from_numpy({"bits": bits}).map_batches(lambda batch: {"x": batch["bits"].view(ml_dtypes.bfloat16)})
    with DeviceFeed(pipeline.batch(len(bits), "drop"), service=service) as feed:
        (batch,) = feed
    assert batch["x"].dtype == feed.element_spec["x"].dtype == jax.numpy.bfloat16
    np.testing.assert_array_equal(np.asarray(batch["x"]).view(np.uint16), bits)


def test_a_mode_without_a_position_feeds_but_has_no_state(service):
    with DeviceFeed(ROWS, service=service, processing_mode="parallel_epochs", batch_format="arrow") as feed:
        assert sorted(fed_ids(feed)) == sorted(epoch_ids(0) * 2)
        with pytest.raises(dc.CheckpointError, match="parallel_epochs"):
            feed.state_dict()


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ([1], {}, TypeError, "expected a pipeline"),
        (dc.range(8), {}, ValueError, "needs batches"),
        (dc.range(8).batch(3), {}, ValueError, "batch size that the devices divide"),
        (dc.range(8).map(lambda row: {"name": "a"}).batch(4), {}, TypeError, "'name' has dtype object"),
        (ROWS, {"sharding": PartitionSpec("data")}, TypeError, "NamedSharding"),
        (ROWS, {"columns": ["typo"]}, ValueError, "no columns"),
        (ROWS, {"host_columns": ["typo"]}, ValueError, "for host_columns"),
        (ROWS, {"prefetch": -1}, ValueError, "prefetch must be at least 0"),
        (ROWS, {"num_consumers": 2}, TypeError, "follow from the sharding"),
    ],
)
def test_bad_arguments(service, source, options, error, message):
    with pytest.raises(error, match=message):
        DeviceFeed(source, service=service, **options)


def test_a_dataset_with_a_short_last_batch_is_refused(service):
    with dc.distribute(ROWS, service) as dataset:
        with pytest.raises(ValueError, match='remainder="pad"'):
            DeviceFeed(dataset)
        with pytest.raises(TypeError, match="are for a pipeline"):
            DeviceFeed(dataset, timeout=1)


def test_hosts_that_hold_the_same_rows_are_one_consumer():
    held = {0: {2, 3}, 1: {0, 1}, 2: {2, 3}, 3: {0, 1}}
    assert [(share.index, share.count) for share in (HostShare.among(held, host) for host in held)] == [
        (1, 2),
        (0, 2),
    ] * 2
    for uneven in ({0: {0, 1, 2}, 1: {3}}, {0: {0, 1}, 1: {1, 2}, 2: {2, 3}}):
        with pytest.raises(ValueError, match=r"host 0 has \[0, 1"):
            HostShare.among(uneven, 0)
