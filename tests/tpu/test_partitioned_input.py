import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from dataset_client.tpu import narrow_for_jax, partitioned_input
from tests.tpu.helpers import mesh_of


def pieces(count):
    return [np.arange(10, dtype=np.float32).reshape(2, 5) + 100 * index for index in range(count)]


def assert_piece_i_on_device_i(array, inputs, devices):
    held = {shard.device: shard.data for shard in array.addressable_shards}
    assert len(held) == len(inputs)
    for device, piece in zip(devices, inputs, strict=False):
        np.testing.assert_array_equal(held[device], piece)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("axis", [0, 1])
def test_pieces_follow_each_other(axis, count):
    array = partitioned_input(pieces(count), axis)
    np.testing.assert_array_equal(array, np.concatenate(pieces(count), axis))
    assert_piece_i_on_device_i(array, pieces(count), jax.devices())


@pytest.mark.parametrize("options", [{"partition_dim": -1}, {"partition_dims": []}])
@pytest.mark.parametrize("piece", [pieces(1)[0], np.float32(7)])
def test_replicated(options, piece):
    array = partitioned_input([piece] * 3, **options)
    assert array.shape == piece.shape and array.is_fully_replicated
    assert_piece_i_on_device_i(array, [piece] * 3, jax.devices())


def test_several_partition_dimensions():
    inputs = pieces(4)
    array = partitioned_input(inputs, partition_dims=[2, 2])
    np.testing.assert_array_equal(array, np.block([inputs[:2], inputs[2:]]))
    assert_piece_i_on_device_i(array, inputs, jax.devices())


@pytest.mark.parametrize(
    ("options", "spec"),
    [({}, PartitionSpec(("x", "y"))), ({"partition_dims": [2, 2]}, PartitionSpec("x", "y"))],
)
def test_the_callers_mesh_sets_the_order(options, spec):
    devices = jax.devices()[::-1]
    mesh = jax.sharding.Mesh(np.array(devices).reshape(2, 2), ("x", "y"))
    array = partitioned_input([jnp.asarray(piece) for piece in pieces(4)], mesh=mesh, **options)
    assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    assert_piece_i_on_device_i(array, pieces(4), devices)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ([], {}, ValueError, "empty"),
        (np.zeros((2, 2)), {}, TypeError, "list of pieces"),
        (pieces(2), {"partition_dim": -2}, ValueError, "from -1 to 1, got -2"),
        (pieces(2), {"partition_dim": 2}, ValueError, "from -1 to 1, got 2"),
        ([1.0, 2.0], {}, ValueError, "rank-0"),
        ([np.zeros((2, 5)), np.zeros((3, 5))], {}, ValueError, r"Piece 1 .* shape \(3, 5\)"),
        ([np.zeros(2, np.int32), np.zeros(2, np.int64)], {}, TypeError, "dtype int64"),
        ([np.array(["a"])], {}, TypeError, "only numbers"),
        (pieces(3), {"partition_dims": [2, 2]}, ValueError, "product of 3"),
        (pieces(4), {"partition_dims": [4]}, ValueError, "its 2 axes"),
        (pieces(4), {"partition_dims": [-2, -2]}, ValueError, "at least 1"),
        (pieces(4), {"partition_dims": [2, 2], "partition_dim": 1}, ValueError, "Pass one"),
        (pieces(5), {}, ValueError, "has 4 devices"),
        (pieces(2), {"global_shape": (8, 5)}, ValueError, r"\(4, 5\), not global_shape"),
        ([np.array([2**32 + 5])], {"name": "user"}, ValueError, "'user' .* 4294967301"),
    ],
)
def test_rejections(inputs, options, error, message):
    with pytest.raises(error, match=message):
        partitioned_input(inputs, **options)


def test_a_mesh_that_does_not_fit():
    with pytest.raises(ValueError, match="mesh has 4 devices"):
        partitioned_input(pieces(2), mesh=mesh_of(4))
    with pytest.raises(ValueError, match="cannot be grouped"):
        partitioned_input(pieces(4), partition_dims=[2, 2], mesh=mesh_of(4))


@pytest.mark.parametrize(("value", "dtype"), [(2**31, np.int64), (-(2**31) - 1, np.int64), (2**32, np.uint64)])
def test_integers_that_would_wrap_are_refused_unless_x64_is_on(value, dtype):
    values = np.array([0, value], dtype)
    with pytest.raises(ValueError, match=f"'user' .* {value},"):
        narrow_for_jax(values, "user")
    with jax.enable_x64(True):
        assert narrow_for_jax(values, "user") is values


@pytest.mark.parametrize(
    "values",
    [
        np.array([-(2**31), 2**31 - 1]),
        np.array([2**32 - 1], np.uint64),
        np.array([], np.int64),
        np.array([0.5]),
        np.array([True]),
        np.array([1], ml_dtypes.bfloat16),
    ],
)
def test_values_that_fit_narrow_as_in_jax(values):
    np.testing.assert_array_equal(narrow_for_jax(values, "x"), np.asarray(jax.device_put(values)), strict=True)
