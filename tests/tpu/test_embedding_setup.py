import socket
from dataclasses import replace

import numpy as np
import pytest

from dataset_client import tpu
from dataset_client.tpu import EmbeddingConfig, FeatureConfig, TableConfig
from tests.tpu.helpers import mesh_of, whole

TABLE = TableConfig("item", 13, 3)
CONFIG = EmbeddingConfig([TABLE])


def collated(plan):
    return tpu.collate_embedding_memory(tpu.configure_embedding_memory(plan))


def test_the_steps_one_by_one():
    plan = tpu.plan_embeddings(CONFIG)
    assert plan == tpu.plan_embeddings(EmbeddingConfig([TableConfig("item", 13, 3)]))
    assert (plan.rows_per_device, plan.bytes_per_device) == ((4,), 4 * 3 * 4 * 4)
    network = tpu.configure_embedding_host(plan, collated(plan), CONFIG)
    assert (network.host, network.index, network.address) == (socket.gethostname(), 0, None)
    w, v, m, accumulators = whole(tpu.connect_embedding_hosts(network), "item")
    assert len(np.unique(w)) == w.size and (v == np.float32(1e-6)).all() and not m.any() and not accumulators.any()
    with pytest.raises(ValueError, match="already connected"):
        tpu.connect_embedding_hosts(network)


def test_initial_rows_depend_on_the_seed_and_not_on_the_devices():
    def initial(config, num_devices):
        return whole(tpu.configure_embeddings(config, mesh_of(num_devices)), "item").parameters

    np.testing.assert_array_equal(initial(CONFIG, 3), initial(CONFIG, 4))
    assert (initial(replace(CONFIG, seed=1), 4) != initial(CONFIG, 4)).all()


def test_inputs_from_another_plan_or_step():
    other = EmbeddingConfig([replace(TABLE, dimension=4)])
    plan = tpu.plan_embeddings(CONFIG)
    with pytest.raises(ValueError, match="dimension of table 'item' is 4, not 3"):
        tpu.configure_embedding_host(plan, collated(plan), other)
    with pytest.raises(ValueError, match="another plan"):
        tpu.configure_embedding_host(plan, collated(tpu.plan_embeddings(other)), CONFIG)
    with pytest.raises(TypeError, match="collate_embedding_memory"):
        tpu.configure_embedding_host(plan, tpu.configure_embedding_memory(plan), CONFIG)


def test_tables_over_the_budget():
    tpu.configure_embeddings(CONFIG, memory_budget_bytes=192)
    with pytest.raises(tpu.EmbeddingMemoryError, match=r"need 192 bytes .* host 0 .* has 191"):
        tpu.configure_embeddings(CONFIG, memory_budget_bytes=191)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: EmbeddingConfig([]), ValueError, "no tables"),
        (lambda: EmbeddingConfig([TABLE, TABLE]), ValueError, "named 'item'"),
        (lambda: EmbeddingConfig(["item"]), TypeError, "TableConfig"),
        (lambda: EmbeddingConfig([TABLE], [FeatureConfig("f", "user")]), ValueError, "no table 'user'"),
        (lambda: EmbeddingConfig([TABLE], row_split="hash"), ValueError, "'hash'"),
        (lambda: TableConfig("", 1, 1), ValueError, "name must not be empty"),
        (lambda: TableConfig("t", 0, 1), ValueError, "vocabulary_size of table 't'"),
        (lambda: TableConfig("t", 2**31, 1), ValueError, "vocabulary_size of table 't'"),
        (lambda: TableConfig("t", 1, 2.0), TypeError, "dimension of table 't'"),
        (lambda: FeatureConfig("f", "t", "max"), ValueError, "'max'"),
        (lambda: tpu.HostGroup(index=2, size=2), ValueError, "from 0 to 1"),
    ],
)
def test_bad_configs(build, error, message):
    with pytest.raises(error, match=message):
        build()
