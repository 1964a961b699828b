"""Indexable objects, generators, and sources that users write."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest

import dataset_client as dc
from tests.contract import check_contract
from tests.core.sources.writers import rows_of, schema_of
from tests.support import ids


@dataclass
class Augmented:
    bad: int = -1

    def __len__(self):
        return 50

    def __getitem__(self, index):
        if index == self.bad:
            raise KeyError("no such picture")
        return np.random.random((2, 3)), index


def test_indexable(service):
    pipeline = dc.from_indexable(Augmented(), ["image", "id"]).shuffle().batch(16)
    batches = check_contract(pipeline, service, expected=range(50))
    assert len(np.unique(np.concatenate([batch["image"] for batch in batches]))) == 50 * 6
    assert list(schema_of(dc.from_indexable(Augmented()))) == ["item_0", "item_1"]
    assert rows_of(dc.from_indexable(["a", "b"])) == [{"data": "a"}, {"data": "b"}]


def test_indexable_errors_name_the_row(service):
    pipeline = dc.from_indexable(Augmented(bad=37), ["image", "id"]).shuffle()
    with pytest.raises(dc.UserFunctionError, match="KeyError on row 37"), dc.distribute(pipeline, service) as dataset:
        list(dataset)
    assert sorted(ids(pipeline.skip_errors(1))) == [i for i in range(50) if i != 37]


def reusing(shard):
    row = {}
    for number in shard:
        row.update(id=number, noise=random.random())
        yield row


@pytest.mark.parametrize("shuffled", [False, True])
def test_generator(shuffled, service):
    pipeline = dc.from_generator(reusing, [range(0), range(200), range(200, 203)], shard_rows=50)
    batches = check_contract((pipeline.shuffle() if shuffled else pipeline).batch(50), service, expected=range(203))
    assert len(set(ids(batches, "noise"))) == 203


def test_a_generator_draws_alike_in_blocks_of_any_size():
    small, large = (dc.from_generator(reusing, [range(3000)], shard_rows=guess) for guess in (100, 1_000_000))
    assert rows_of(small) == rows_of(large)


@pytest.mark.parametrize("last, error", [(lambda: 1 / 0, "on row 300 "), (lambda: 0.5, "rows 256 to 300 ")])
def test_whole_groups_come_before_a_generators_error(last, error):
    def numbers():
        yield from range(300)
        yield last()

    seen = []
    with pytest.raises(dc.DataServiceError, match=error):
        seen.extend(row["data"] for row in dc.from_generator(numbers, shard_rows=1_000_000))
    assert seen == list(range(256))


def test_endless_generator(service):
    check_contract(dc.from_generator(itertools.count, columns="id").take(30).batch(16), service, expected=range(30))


def test_generator_errors():
    def failing(shard):
        yield from range(100)
        if shard:
            raise OSError("gone")

    def widening():
        yield from [*range(100), 0.5]

    with pytest.raises(dc.UserFunctionError, match="OSError on row 100 of shard 1: gone"):
        rows_of(dc.from_generator(failing, 2))
    with pytest.raises(dc.SchemaError, match=r"rows 64 to 100 of shard 0.*'data' is double.*schema="):
        rows_of(dc.from_generator(widening))
    assert rows_of(dc.from_generator(widening, schema={"data": pa.float32()}))[-1] == {"data": 0.5}


@dataclass(frozen=True)
class Guessed(dc.Source):
    """Splits of these sizes, each of which it takes to hold `guess` rows."""

    name = "guessed"
    counted = False

    sizes: tuple[int, ...]
    guess: int

    def inspect(self):
        edges = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        return dc.Listing(pa.schema({"id": pa.int64()}), [dc.Split(self.guess, locator=each) for each in edges], "1")

    def read(self, split, schema, batch_rows):
        yield from pa.table({"id": pa.array(range(*split.locator), pa.int32())}).to_batches(5)


@pytest.mark.parametrize("guess", [1, 20, 200])
@pytest.mark.parametrize("window", [None, 16, 300])
def test_wrong_estimates(guess, window, service, monkeypatch):
    monkeypatch.setattr("dataset_core.compute.sizes.handy_rows", lambda _: 8)
    pipeline = dc.Pipeline.from_source(Guessed((0, 16, 75, 1, 0, 40), guess))
    pipeline = pipeline.shuffle(window_rows=window) if window else pipeline
    check_contract(pipeline.repeat(2).batch(57), service, expected=[*range(132)] * 2)


def test_wrong_estimates_resume_on_other_consumers(service):
    pipeline = dc.Pipeline.from_source(Guessed((90, 3, 0, 51), 20)).shuffle(window_rows=40)
    expected = ids(pipeline)
    with dc.distribute(pipeline.batch(24), service) as dataset:
        batches = iter(dataset)
        assert ids(itertools.islice(batches, 2)) == expected[:48]
        state = dataset.state_dict()
    options = {"job_name": "two", "num_consumers": 2}
    with (
        dc.distribute(pipeline.batch(12, "pad"), service, consumer_index=0, **options) as first,
        dc.distribute(pipeline.batch(12, "pad"), service, consumer_index=1, **options) as second,
    ):
        first.load_state_dict(state)
        second.load_state_dict(state)
        assert ids(itertools.chain(*zip(first, second, strict=True))) == expected[48:]


@dataclass(frozen=True)
class Squares(dc.IndexedSource):
    name = "squares"

    bad: int = -1

    def inspect(self):
        return dc.Listing(pa.schema({"id": pa.int64()}), [dc.Split(100)], "1")

    def take(self, rows, schema, split):
        if self.bad in rows:
            raise KeyError(self.bad)
        return pa.record_batch([np.asarray(rows) ** 2], schema=schema)


def test_own_indexed_source(service):
    squares = [i * i for i in range(100)]
    check_contract(dc.Pipeline.from_source(Squares()).shuffle().batch(40), service, expected=squares)
    with pytest.raises(dc.SourceError, match=r"cannot read squares at row \d+: KeyError: 50"):
        rows_of(dc.Pipeline.from_source(Squares(bad=50)))
