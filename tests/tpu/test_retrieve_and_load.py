from dataclasses import replace

import jax
import numpy as np
import pytest

from dataset_client.tpu import (
    EmbeddingConfig,
    TableConfig,
    configure_embeddings,
    shards,
)
from dataset_core.errors import CheckpointError
from tests.tpu.helpers import mesh_of, whole

CONFIG = EmbeddingConfig([TableConfig("item", 13, 3)])
BATCH = {"item": np.array([0, 12, 5, 5, 7, 1, 12, 3, 9, 9, 9, 4])}


def accumulate(tables):
    tables.accumulate(BATCH, tables.lookup(BATCH))


def trained(config=CONFIG):
    tables = configure_embeddings(config, mesh_of(4))
    accumulate(tables)
    tables.apply()
    return tables


@pytest.mark.parametrize("row_split", ["div", "mod"])
@pytest.mark.parametrize("num_shards", [1, 5, 13])
def test_shards_follow_tensorflows_split_and_load_on_other_devices(row_split, num_shards):
    config = replace(CONFIG, row_split=row_split)
    source = trained(config)
    accumulate(source)
    everything = np.array(whole(source, "item"))
    saved = [source.retrieve_proximal_yogi_parameters(num_shards, s, 0, config=config) for s in range(num_shards)]
    for index, shard in enumerate(saved):
        div, mod = np.array_split(np.arange(13), num_shards)[index], np.arange(index, 13, num_shards)
        np.testing.assert_array_equal(shard, everything[:, div if row_split == "div" else mod], strict=True)

    target = configure_embeddings(config, mesh_of(3))
    target.load(saved, table_name="item", step=source.step)
    np.testing.assert_array_equal(whole(target, "item"), everything)
    source.apply()
    target.apply()
    np.testing.assert_allclose(whole(target, "item"), whole(source, "item"), atol=1e-6)


def test_a_large_shard_is_retrieved_in_chunks(monkeypatch):
    tables = trained()
    expected = whole(tables, "item")
    monkeypatch.setattr(shards, "_CHUNK_BYTES", 1)
    np.testing.assert_array_equal(whole(tables, "item"), expected)


def test_tensorflows_cleared_marker_is_not_a_gradient():
    tables = trained()
    before = whole(tables, "item")
    marker = np.ones((13, 3), np.int32).view(np.float32)
    tables.load([before._replace(gradient_accumulators=marker)], 0, step=1)
    tables.apply()
    np.testing.assert_array_equal(whole(tables, "item")[:3], before[:3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 0), "exactly one"),
        ((1, 0, 0, "item"), "exactly one"),
        ((1, 0, 1), "table_id must be from 0 to 0"),
        ((1, 0, -1, "user"), "no table 'user'"),
        ((0, 0, 0), "from 1 to 13, got 0"),
        ((14, 0, 0), "none may be empty"),
        ((2, 2, 0), "shard_id"),
        ((2, -1, 0), "shard_id"),
        ((1, 0, 0, "", replace(CONFIG, seed=1)), "seed is 1, not 0"),
    ],
)
def test_bad_retrieves(arguments, message):
    with pytest.raises(ValueError, match=message):
        configure_embeddings(CONFIG).retrieve_proximal_yogi_parameters(*arguments)


def test_bad_loads():
    tables = trained()
    first, second = (tables.retrieve_proximal_yogi_parameters(2, index, 0) for index in range(2))
    for bad, message in [
        ([], "no shards"),
        ([first], r"not \(13, 3\)"),
        ([first, second[:3]], "got 3 items"),
    ]:
        with pytest.raises(ValueError, match=message):
            tables.load(bad, 0, step=0)


@pytest.mark.parametrize(("num_devices", "as_numpy"), [(4, False), (3, False), (3, True)])
def test_training_resumes_from_a_state_dict(num_devices, as_numpy):
    source = trained()
    state = jax.tree.map(np.array, source.state_dict()) if as_numpy else source.state_dict()
    target = configure_embeddings(CONFIG, mesh_of(num_devices))
    accumulate(source)
    source.apply()
    for _ in range(2):  # Training must leave the state as it was.
        target.load_state_dict(state)
        accumulate(target)
        target.apply()
        np.testing.assert_allclose(whole(target, "item"), whole(source, "item"), atol=1e-6)


def test_a_state_dict_is_of_whole_steps_and_of_these_tables():
    tables = trained()
    state = tables.state_dict()
    with pytest.raises(ValueError, match="vocabulary_size 14, not 13"):
        tables.load_state_dict(state | {"tables": {"item": state["tables"]["item"] | {"vocabulary_size": 14}}})
    with pytest.raises(ValueError, match=r"tables \['item'\]"):
        tables.load_state_dict(state | {"tables": {}})
    accumulate(tables)
    with pytest.raises(CheckpointError, match=r"apply\(\)"):
        tables.state_dict()
