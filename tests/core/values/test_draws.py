"""The same result in every process: generators, hashes, and the order of a batch function's rows."""

import functools
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import dataset_client as dc
from dataset_core.compute.chain import Chain
from dataset_core.stages.base import BlockRun
from dataset_core.stages.functions import Map, MapBatches
from dataset_core.stages.own_generators import survey

SHARED = np.random.default_rng()


class Inner:
    __slots__ = ("python",)
    legacy = np.random.RandomState()

    def __init__(self):
        self.python = random.Random()


class Jitter:
    def __init__(self):
        self.parts, self.draw = {"steps": [Inner()]}, np.random.Generator(np.random.Philox()).random

    def __call__(self, row):
        inner = self.parts["steps"][0]
        return {"x": [inner.python.gauss(0, 1), inner.legacy.normal(), self.draw(), SHARED.random()]}


def draws(batches):
    return [value for batch in batches for row in batch["x"] for value in row.tolist()]


@pytest.mark.parametrize("function", [Jitter, Jitter()])
def test_own_generators_are_seeded(function, service):
    pipeline, state = dc.range(601).map(function).batch(100), SHARED.bit_generator.state
    with dc.distribute(pipeline, service) as dataset:
        first, second = draws(dataset), draws(dataset)
    assert len(set(first + second)) == 2 * 4 * 601
    assert draws(pipeline) == first
    assert SHARED.bit_generator.state == state


def run(stage, batch, first=0, group_rows=128):
    block = BlockRun("", "", False, group_rows=group_rows, draw_rows=32)
    output = Chain([stage]).run(batch, block, [2**63 + 5], [None], first).batches[-1]
    assert block.failure is None
    return output, block.notes


def imports(row):
    import random

    return {"x": [random.random()]}


@pytest.mark.parametrize(
    "function",
    [
        Jitter,
        imports,
        lambda row, rng: {"x": [rng.random(), rng.spawn(1)[0].random()]},
        lambda row: {"x": [random.random(), np.random.rand()]},
        functools.partial(lambda draw, row: {"x": [draw()]}, np.random.rand),
    ],
)
def test_draws_do_not_depend_on_the_size_of_a_slice(function):
    rows = pa.record_batch({"id": range(512)})
    whole = run(Map(function), rows)[0]["x"].flatten().to_pylist()
    parts = [run(Map(function), rows[at : at + 128], at)[0]["x"].flatten().to_pylist() for at in range(0, 512, 128)]
    assert whole == [value for part in parts for value in part] and len(set(whole)) == len(whole)


def test_only_a_function_that_cannot_draw_goes_unseeded():
    def helper():
        return random.random()

    numbers, table = iter(random.random, None), {"a": helper}
    assert not survey(lambda row: {"x": np.sqrt(len(row["text"].split()))})[1]
    loud = [lambda: np.random.rand(), lambda: next(numbers), lambda: table["a"](), lambda: pa.scalar(1), imports]
    assert all(survey(function)[1] for function in loud)
    # In a module that has not imported `random`:
    assert not survey(eval("lambda row, rng: np.sqrt(rng.random())", {"np": np}))[1]
    assert survey(eval("lambda row, rng: rng.random() + np.random.random()", {"np": np}))[1]


def test_executors_hash_alike(monkeypatch):
    monkeypatch.setenv("DATASET_SERVICE_PROCESSES", "1")
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    served = {row["hash"] for row in dc.distribute(dc.range(9).map(lambda row: {"hash": hash("a")}))}
    expected = subprocess.check_output([sys.executable, "-c", "print(hash('a'))"], env={"PYTHONHASHSEED": "0"})
    assert served == {int(expected)}


N = 128
KEYS = {
    "id": np.arange(N),
    "text": np.array([f"user-{n:04}" for n in range(N)], object),
    "tokens": np.fromiter((np.arange(n, n + 1 + n % 5) for n in range(N)), object),
    "image": np.arange(N * 4).reshape(N, 2, 2),
}


def in_place(batch, rng):
    rng.shuffle(batch["key"])
    return batch


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(
    ("function", "same"),
    [
        (lambda b, rng: {"key": rng.permutation(b["key"]), "zero": b["zero"]}, False),
        (lambda b, rng: {"renamed": rng.permutation(b["key"])}, False),
        (lambda b, rng: {"key": b["key"][np.sort(rng.permutation(N)[:50])]}, False),
        (in_place, False),
        (lambda b, rng: {**b, "zero": rng.integers(0, N, N)}, True),
        (lambda b, rng: {"key": b["key"][::2], "noise": rng.random(N // 2)}, True),
        (lambda b, rng: {"noise": rng.random(N)}, True),
    ],
)
def test_the_note_tells_other_rows_from_other_values(key, function, same):
    def notes(seed, group_rows=N):
        (batch,) = dc.from_numpy({"zero": np.zeros(N, int), "key": KEYS[key]}).batch(N).iterate(batch_format="arrow")
        stage = MapBatches(lambda b: function(b, np.random.default_rng(seed)))
        return run(stage, batch, group_rows=group_rows)[1]

    assert (notes(1) == notes(2)) == same
    assert notes(1) == notes(1) and notes(1, 0) == notes(2, 0)
