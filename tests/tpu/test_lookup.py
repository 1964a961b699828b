import jax
import numpy as np
import pytest

from dataset_client.jax.layout import RowLayout
from dataset_client.tpu import EmbeddingConfig, FeatureConfig, TableConfig, configure_embeddings, kernels
from tests.tpu.helpers import mesh_of, ragged, whole

CONFIG = EmbeddingConfig(
    [TableConfig("item", 13, 3)], [FeatureConfig("seen", "item", "mean"), FeatureConfig("pair", "item")]
)
BATCH = {
    "seen": ragged([[0, 12, 12], [], [5], [1, 2, 3, 4, 5, 6, 7], [], [], [9, 9], [99]]),
    "pair": np.array([[0, 0], [1, 12], [4, 3], [7, 8], [11, 2], [6, 6], [3, 10], [-1, -1]]),
    "_valid": np.arange(8) < 7,
}


@pytest.fixture(scope="module")
def tables():
    return configure_embeddings(CONFIG)


def weights(name):
    """Returns the dense [examples, vocabulary] matrix that a lookup multiplies the table by."""
    counts = np.array([*(np.bincount(ids, minlength=13) for ids in BATCH[name][:7]), np.zeros(13)])
    return counts / np.maximum(counts.sum(1, keepdims=True), 1) if name == "seen" else counts


@pytest.mark.parametrize("explicit_axes", [False, True])
def test_lookup_is_a_matrix_product_and_accumulate_its_transpose(explicit_axes):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2) if explicit_axes else mesh_of(4)
    with jax.set_mesh(mesh if explicit_axes else None):
        tables = configure_embeddings(CONFIG, mesh)
        table = whole(tables, "item").parameters
        ids = tables.prepare(BATCH)
        activations = tables.lookup(ids)
        for name, spec in tables.activation_spec(8).items():
            np.testing.assert_allclose(activations[name], weights(name) @ table, atol=1e-6)
            assert activations[name].sharding.is_equivalent_to(spec.sharding, 2)

        tables.accumulate(ids, activations)
        expected = sum(weights(name).T @ weights(name) @ table for name in activations)
        np.testing.assert_allclose(whole(tables, "item").gradient_accumulators, expected, atol=1e-5)
        tables.apply()
        tables.load_state_dict(tables.state_dict())
        assert (whole(tables, "item").parameters != table).all()


def test_columns_may_be_on_the_devices_or_hold_no_ids(tables):
    batch = {
        "seen": ragged([[]] * 8),
        **jax.device_put({k: BATCH[k] for k in ("pair", "_valid")}, tables.sharding),
    }
    activations = tables.lookup(batch)
    assert not np.asarray(activations["seen"]).any()
    np.testing.assert_array_equal(activations["pair"], tables.lookup(BATCH)["pair"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"_valid": np.ones(8, bool)}, ValueError, "'seen' has the id 99 in row 7, but table 'item'"),
        ({"pair": np.arange(8) - 1}, ValueError, "'pair' has the id -1 in row 0"),
        ({"pair": np.arange(8) + 7}, ValueError, "id 13 in row 6"),
        ({"pair": np.full(8, 2**32 + 5)}, ValueError, "id 4294967301"),
        ({"pair": np.zeros(8)}, TypeError, "float64"),
        ({"pair": np.zeros((8, 1, 1), int)}, ValueError, r"shape \(8, 1, 1\)"),
        ({"pair": np.zeros(6, int)}, ValueError, "multiple of 4"),
        ({"pair": np.full(8, None)}, TypeError, "not an array of ids"),
        ({"pair": np.full(8, "word", object)}, TypeError, "not an array of ids"),
        ({"_valid": np.ones(8, int)}, ValueError, r"must be bool\[8\]"),
    ],
)
def test_bad_ids(tables, change, error, message):
    with pytest.raises(error, match=message):
        tables.lookup(BATCH | change)


def test_columns_must_be_those_of_one_batch(tables):
    with pytest.raises(ValueError, match=r"no ids for the features \['seen'\]"):
        tables.lookup({"pair": BATCH["pair"]})
    with pytest.raises(ValueError, match="different numbers of rows"):
        tables.lookup({"pair": np.zeros(4, int), "seen": np.zeros(8, int)})


@pytest.mark.parametrize(("name", "message"), [("pair", r"not \(8, 3\)"), ("other", "features are")])
def test_bad_gradients_change_nothing(tables, name, message):
    with pytest.raises(ValueError, match=message):
        tables.accumulate(BATCH, {"seen": np.ones((8, 3)), name: np.ones((8, 2))})
    assert not whole(tables, "item").gradient_accumulators.any()


def test_no_program_of_a_step_copies_the_table():
    """With a table of 64 GiB, each program's memory beyond its arguments is that of the batch."""
    layout = RowLayout(mesh_of(4))

    def rows(*shape, dtype=np.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.rows)

    table, packed = rows(2**29, kernels.SLOTS * 8), rows(64, 3, dtype=np.int32)
    for lowered in [
        kernels.lookup.lower(layout, True, 256, table, packed),
        kernels.accumulate.lower(layout, True, table, packed, rows(256, 8)),
        kernels.apply.lower(layout, CONFIG.tables[0].optimizer, table, [packed], 0.1),
    ]:
        memory = lowered.compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 2**20
