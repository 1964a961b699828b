"""Trainer and Accelerate on two `gloo` ranks. rank.py has the programs."""

import json

import numpy as np
import pytest

from tests.interop.trainers.models import SummedLine, filtered, trainer
from tests.interop.trainers.rank import RUNS
from tests.tpu import ranks

SECONDS = 600  # for all the scenarios together
pytestmark = pytest.mark.timeout(SECONDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    host, port = ranks.free_address().split(":")
    variables = {"MASTER_ADDR": host, "MASTER_PORT": port, "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    with ranks.started([["-m", "tests.interop.trainers.rank", folder]] * 2, **variables) as processes:
        outputs = [process.communicate(timeout=SECONDS)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], outputs
    return folder


def results(folder, scenario):
    return [json.loads((folder / f"{rank}.json").read_text())[scenario] for rank in (0, 1)]


def steps_of(pipeline, epochs=2):
    """The ids of each step of both ranks, checked to be every row once an epoch."""
    found = [[row["ids"] for row in pipeline.iterate(epoch=epoch)] for epoch in range(epochs)]
    assert all(len(set(ids)) == len(ids) for ids in found) and found[0] != found[1]
    return [[ids[start : start + 8] for start in range(0, len(ids), 8)] for ids in found]


def descend(updates):
    """The weight after a step of gradient descent on each list of ids."""
    weight = 0.5
    for ids in map(np.array, updates):
        weight -= 0.1 * np.mean(2 * (weight * ids / 32 - np.sin(ids)) * ids / 32)
    return pytest.approx(weight, rel=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_trainer_trains_on_every_row_once_and_on_no_filler(folder, name):
    pipeline, arguments, _ = RUNS[name]
    epochs, together = steps_of(pipeline), arguments.get("gradient_accumulation_steps", 1)
    first, second = (each[f"{name} None"] for each in results(folder, "training"))
    steps = [step for epoch in epochs for step in epoch]
    assert first["seen"] == [step[:4] for step in steps]
    assert second["seen"] == [step[4:] or steps[i - 1][4:5] for i, step in enumerate(steps)]  # or a stand-in
    updates = [np.concatenate(epoch[i : i + together]) for epoch in epochs for i in range(0, len(epoch), together)]
    assert first["weight"] == second["weight"] == descend(updates)


@pytest.mark.parametrize(("name", "batches"), [("known", [3, 5, 7, 10]), ("unknown", [3, 4, 7, 8])])
def test_trainer_resumes_at_the_next_batch(folder, name, batches):
    first, second = results(folder, "training")
    for step, done in zip(RUNS[name][2], batches, strict=True):
        whole, resumed = first[f"{name} None"], first[f"{name} {step}"]
        assert resumed["seen"] == whole["seen"][done:]
        assert resumed["weight"] == second[f"{name} {step}"]["weight"] == whole["weight"]
        assert resumed["epoch"] == pytest.approx(whole["epoch"])


def test_one_process_resumes_what_two_saved(folder, tmp_path):
    pipeline, model = RUNS["known"][0], SummedLine()
    made = trainer(tmp_path, model, pipeline, per_device_train_batch_size=8, num_train_epochs=2)
    made.train(str(folder / "known/checkpoint-3"))
    made.train_dataset.close()
    steps = [step for epoch in steps_of(pipeline) for step in epoch]
    assert model.seen == steps[3:]
    assert model.weight.item() == descend(steps)


def test_trainer_predicts_and_evaluates_every_row_once(folder):
    expected = {name: np.arange(1, int(name) + 1) for name in ("35", "38", "2")}
    expected |= dict.fromkeys(("own batches", "dataset"), expected["35"])
    expected |= {"unknown": np.array([id for id in range(37) if id % 4]), "padded twice": np.tile(np.arange(1, 6), 2)}
    for rank in results(folder, "prediction"):
        assert rank.keys() == expected.keys()
        for name, ids in expected.items():
            found, loss = rank[name], np.mean((ids / 64 - np.sin(ids)) ** 2)
            assert found["ids"] == ids.tolist()
            assert found["test_rows"] == found["eval_rows"] == found["eval_losses"] == len(ids)
            assert found["test_loss"] == found["eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_language_model_learns_what_a_plain_loop_teaches_it(folder):
    for found in results(folder, "language_model"):
        assert found["error"] < 1e-6 and found["labels"]


def test_accelerate_sees_every_row_once_and_resumes_at_the_next_batch(folder):
    steps = [step + [0] * (8 - len(step)) for epoch in steps_of(filtered(47).shuffle(seed=0)) for step in epoch]
    ids = np.arange(1, 12)
    for rank, found in enumerate(results(folder, "docs")):
        whole = found["whole"]
        assert whole["seen"][:-2] == [step[4 * rank :][:4] for step in steps]  # the last two are the evaluation's
        assert whole["losses"] == pytest.approx((whole["weight"] * ids / 32 - np.sin(ids)) ** 2, abs=1e-6)
        assert found["resumed"] == whole


def test_accelerate_gathers_no_filler_from_any_step(folder):
    expected = {"tensors": [1, 2, 3, 4, 5] * 2, "strings": list("12345") * 2, "sums": [3, 7, 5, 0] * 2}
    assert results(folder, "gathering") == [expected] * 2


def test_other_ways_raise_with_the_right_one(folder):
    for found in results(folder, "other_ways"):
        assert "Pass its pipeline" in found.pop("undivided")
        assert [way for way, error in found.items() if "dataset_client.torch.transformers.Trainer" not in error] == []


def test_ranks_that_hold_one_model_get_the_same_batches(folder):
    assert results(folder, "one_model") == [[[[1, 2, 3, 4], [5, 6]], [1, 2, 3, 4, 5, 6]]] * 2
