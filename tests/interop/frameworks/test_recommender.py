"""examples/recommender.py as real `jax.distributed` processes, with Orbax."""

import re

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from examples.recommender import ITEMS
from tests.tpu import ranks

pytestmark = pytest.mark.timeout(3 * ranks.SECONDS)


def hosts(folder, count):
    program = ["examples/recommender.py", folder]
    if count == 1:
        return [program]
    coordinator = ranks.free_address()
    return [[*program, "--coordinator", coordinator, "--hosts", count, "--index", index] for index in range(count)]


def train(folder, count, devices):
    """The held-out loss by step, and the final parameters."""
    output = ranks.run(hosts(folder, count), JAX_NUM_CPU_DEVICES=str(devices))[0]
    losses = {int(step): float(loss) for step, loss in re.findall(r"step (\d+): held-out loss (\S+)", output)}
    path = folder / "checkpoints" / str(max(losses)) / "model"
    with ocp.PyTreeCheckpointer() as checkpointer:
        as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
        shapes = checkpointer.metadata(path).item_metadata.tree
        model = checkpointer.restore(path, restore_args=jax.tree.map(lambda _: as_numpy, shapes))
    return losses, {**model["dense"], "items": model["tables"]["tables"]["items"]["rows"][:ITEMS]}


def assert_same(parameters, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(parameters[name], values, atol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), 1, devices=1)


def test_two_processes_learn_what_one_does(alone, tmp_path):
    losses, parameters = train(tmp_path, 2, devices=2)
    start, first_epoch, second_epoch = losses.values()
    assert second_epoch < first_epoch < 0.9 * start
    assert losses == pytest.approx(alone[0], abs=1e-5)
    assert_same(parameters, alone[1])


@pytest.mark.parametrize(("before", "after", "devices"), [(2, 1, 1), (1, 2, 2)])
def test_killed_mid_epoch_it_resumes_on_another_host_count(alone, tmp_path, before, after, devices):
    with ranks.started(hosts(tmp_path, before), JAX_NUM_CPU_DEVICES="2") as processes:
        assert any("saved" in line for line in processes[0].stdout)
        for process in processes:
            process.kill()
        processes[0].stdout.read()  # the cluster's worker holds this pipe until it has ended too
    losses, parameters = train(tmp_path, after, devices)
    assert min(losses) not in alone[0]  # it started in the middle of an epoch
    assert max(losses) == max(alone[0])
    assert_same(parameters, alone[1])
