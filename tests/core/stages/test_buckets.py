"""bucket_by_length."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from dataset_core.order import stream
from tests.core.stages.helpers import check_everywhere, documents, interrupted, resumed
from tests.support import ids

LIMITS = [4, 16, 40]
LENGTHS = np.random.default_rng(0).integers(0, 41, 100)


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "STEPS_PER_BUCKET", 1)  # several pools in a short stream
    pq.write_table(documents(LENGTHS), tmp_path / "a.parquet", row_group_size=17)
    return dc.read_parquet(tmp_path).shuffle(2, window_rows=40)


def test_it_keeps_the_contract_and_pads_each_step_to_its_bucket(rows, service):
    batches = check_everywhere(rows.bucket_by_length("tokens", LIMITS, pad=-1), 4, service, expected=range(100))
    originals = documents(LENGTHS)["tokens"].to_pylist()
    for batch in batches:
        width = batch["tokens"].shape[1]
        assert width == min(limit for limit in LIMITS if limit >= batch["tokens_length"].max())
        assert batch["tokens"].flags.writeable
        for i, tokens, length in zip(ids([batch]), batch["tokens"].tolist(), batch["tokens_length"], strict=False):
            assert tokens == originals[i] + [-1] * (width - length)
    assert len({batch["tokens"].shape for batch in batches}) > 1


def test_it_keeps_the_contract_over_a_mix_and_under_a_take(rows, service):
    mixed = dc.mix([rows.repeat(), dc.from_arrow(documents([2] * 30))], [2, 1])
    check_everywhere(mixed.bucket_by_length("tokens", LIMITS).take(70), 4, service, key=None)


def test_parallel_epochs_gives_a_copy_for_each_worker(rows, service):
    pipeline = dc.mix([rows, rows]).bucket_by_length("tokens", LIMITS).batch(8)
    with dc.distribute(pipeline, service, "parallel_epochs") as dataset:
        assert sorted(ids(dataset)) == sorted([*range(100)] * 4)


def test_few_rows_are_padded_beyond_their_own_bucket_and_widths_are_mixed():
    lengths = np.random.default_rng(1).integers(1, 41, 20_000)
    batches = list(dc.from_arrow(documents(lengths)).bucket_by_length("tokens", LIMITS).batch(16))
    needed = np.take(LIMITS, np.searchsorted(LIMITS, lengths)).sum()
    assert sum(batch["tokens"].size for batch in batches) < 1.02 * needed
    assert np.count_nonzero(np.diff([batch["tokens"].shape[1] for batch in batches])) > len(batches) / 3
    assert sorted(ids(batches)) == list(range(20_000))


def test_a_resume_with_another_batch_size_gives_each_row_once(rows, service):
    bucketed = rows.bucket_by_length("tokens", LIMITS)
    before, state = interrupted(bucketed.batch(8), service, 4)
    assert sorted(ids(before + resumed(bucketed.batch(5), service, state))) == list(range(100))


def test_a_resume_with_new_weights_gives_each_row_once(rows, service):
    other = dc.from_arrow(documents([3] * 200).slice(100))

    def mixed(weights):
        return dc.mix([rows, other], weights).bucket_by_length("tokens", LIMITS).batch(8)

    before, state = interrupted(mixed([7, 1]), service, 1)
    after = ids(resumed(mixed([1, 7]), service, state))
    assert sorted(ids(before) + after) == list(range(200))
    assert sum(i >= 100 for i in after[16:40]) == 21


def test_a_resume_counts_skipped_rows_once(rows, service):
    pipeline = rows.map(lambda row: {**row, "x": 1 / (row["id"] % 10)}).skip_errors(10)
    bucketed = pipeline.bucket_by_length("tokens", LIMITS).batch(8)
    before, state = interrupted(bucketed, service, 4)
    assert len(set(ids(before + resumed(bucketed, service, state)))) == 90


def test_a_resume_refuses_rows_whose_lengths_have_changed(rows, service):
    def cut(size):
        shorter = rows.map(lambda row: {"tokens": row["tokens"][:size]}, schema={"tokens": pa.list_(pa.int32())})
        return shorter.bucket_by_length("tokens", LIMITS).batch(8)

    _, state = interrupted(cut(40), service, 1)
    with pytest.raises(dc.CheckpointError):
        resumed(cut(10), service, state)


def test_several_columns_specs_and_arrow_batches(service):
    table = pa.table({"source": [[1], [2, 3, 4, 5, 6]], "target": [[7, 8, 9], None]})
    pipeline = dc.from_arrow(table).bucket_by_length(["source", "target"], [2, 4], pad={"target": -1}, truncate=True)
    with dc.distribute(pipeline.batch(2), service, batch_format="arrow") as dataset:
        (batch,) = dataset
        assert batch.schema == dataset.schema
        assert dataset.element_spec["source"] == dc.ArraySpec((2, None), np.dtype("int64"))
    assert batch.to_pydict() == {
        "source": [[1, 0, 0, 0], [2, 3, 4, 5]],
        "target": [[7, 8, 9, -1], [-1, -1, -1, -1]],
        "source_length": [1, 4],
        "target_length": [3, 0],
    }
    assert [row["source"].shape for row in pipeline] == [(4,), (4,)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a: a.bucket_by_length("tokens", [8, 4]), "rising"),
        (lambda a: a.bucket_by_length("tokens", [4]), "9 values in 'tokens', and the longest bucket holds 4"),
        (lambda a: a.bucket_by_length("id", [4]), "not a list of numbers"),
        (lambda a: a.bucket_by_length("tokens", [9]).repeat(), r"\.repeat\(...\)\.bucket_by_length"),
        (lambda a: dc.concat(a, a.bucket_by_length("tokens", [9])), r"concat\(\[...\]\)\.bucket_by_length"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        list(build(dc.from_arrow(documents([1, 9]))))
