import pickle
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from dataset_client.tpu import CompilationError, CompilationResult, batch_spec, compile_step
from tests.tpu.helpers import column, mesh_of

SPEC = {"x": column((8, 4), np.float32)}


@pytest.fixture
def rows():
    return NamedSharding(mesh_of(4), PartitionSpec("data"))


def doubled(batch):
    return batch["x"] * 2


def test_the_executable_matches_eager_and_takes_one_shape(rows):
    executable, result = compile_step(doubled, SPEC, sharding=rows)
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    np.testing.assert_array_equal(executable({"x": jax.device_put(x, rows)}), doubled({"x": x}))
    assert result.ok and not result.out_of_memory and "multiply" in result.hlo
    assert result.memory.argument_bytes == 32
    assert CompilationResult.from_json(result.to_json()) == result
    with pytest.raises(TypeError):
        executable({"x": jax.device_put(x[:4], rows)})


def test_a_jitted_step_keeps_its_options():
    step = jax.jit(lambda total, batch: total + batch["x"], donate_argnums=0)
    _, result = compile_step(step, SPEC, jax.ShapeDtypeStruct((8, 4), np.float32))
    assert result.memory.alias_bytes == 128


def test_the_global_batch_of_a_dataset(rows):
    spec = {
        "id": column((2,), np.int64),
        "user": {"age": column((2, 3), np.float64)},
        "text": column((2,), object),
    }
    dataset = SimpleNamespace(element_spec=spec, num_consumers=4)
    assert batch_spec(dataset, {"id": rows, "user": None}, columns=["id", "user"]) == {
        "id": jax.ShapeDtypeStruct((8,), np.int32, sharding=rows),
        "user": {"age": jax.ShapeDtypeStruct((8, 3), np.float32)},
    }
    assert batch_spec(dataset, columns=["id"], num_consumers=3)["id"].shape == (6,)
    assert batch_spec(SimpleNamespace(element_spec=SPEC, num_consumers=None))["x"].shape == (8, 4)


@pytest.mark.parametrize(
    ("spec", "options", "error", "message"),
    [
        ({"x": column((None, 4), np.float32)}, {}, ValueError, "'x' .*remainder=\"pad\""),
        ({"s": {"x": column((8, None), object)}}, {}, ValueError, "'s.x' has the ragged shape"),
        ({"x": column((8,), object)}, {}, TypeError, "'x' has dtype object"),
        ({"x": column((6,), np.float32)}, {}, ValueError, r"'x', of global shape \(6,\)"),
        (SPEC, {"columns": ["y"]}, ValueError, r"no columns \['y'\]"),
        (SPEC, {"memory_budget_bytes": 0}, ValueError, "at least 1"),
        ([1], {}, TypeError, "dataset or its element_spec"),
    ],
)
def test_bad_arguments(rows, spec, options, error, message):
    with pytest.raises(error, match=message):
        compile_step(doubled, spec, sharding=rows, **options)


def unregistered(batch):
    return jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct((8, 4), np.float32))(batch["x"])


@pytest.mark.parametrize(
    ("step", "status", "message"),
    [
        (lambda batch: batch["x"] @ batch["x"], "INVALID_ARGUMENT", "TypeError: dot_general"),
        (lambda batch: 1 if batch["x"].sum() else 0, "INVALID_ARGUMENT", "TracerBoolConversionError"),
        (unregistered, "NOT_FOUND", "no_such_target"),
    ],
)
def test_failures_are_raised_or_returned(step, status, message):
    executable, result = compile_step(step, SPEC, check=False)
    assert executable is None and not result.ok and not result.out_of_memory
    assert (result.status, result.failed_hosts) == (status, (0,))
    assert message in result.error_message
    assert bool(result.hlo) == (step is unregistered)
    assert CompilationResult.from_json(result.to_json()) == result
    with pytest.raises(CompilationError, match=message) as caught:
        compile_step(step, SPEC)
    assert pickle.loads(pickle.dumps(caught.value)).result.status == status


def test_the_memory_budget_is_checked_without_running():
    tebibyte = {"x": column((2**19, 2**19), np.float32)}
    _, result = compile_step(doubled, tebibyte)
    assert result.memory.argument_bytes == 2**40
    needed = result.memory.total_bytes
    assert compile_step(doubled, tebibyte, memory_budget_bytes=needed)[1].ok
    _, over = compile_step(doubled, tebibyte, memory_budget_bytes=needed - 1, check=False)
    assert over.out_of_memory and f"{needed:,}" in over.error_message


@pytest.mark.parametrize("text", ["", "[]", '{"status": "OK"}'])
def test_other_text_is_not_a_result(text):
    with pytest.raises(ValueError, match="to_json"):
        CompilationResult.from_json(text)
