"""bucket_by_length."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from dataset_core.order import stream
from tests.contract import check_contract
from tests.core.stages.helpers import check_everywhere, coordinated_steps, documents, interrupted, resumed
from tests.support import ids, side_by_side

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
        (lambda a: a.bucket_by_length({"tokens": [4, 9], "id": [4]}), "a length for each in every bucket"),
        (lambda a: a.batch(tokens=9), "straight after `bucket_by_length`"),
        (lambda a: a.bucket_by_length("tokens", [9]).batch(tokens=8), "no room for one row"),
        (lambda a: a.bucket_by_length("tokens", [9]).batch(tokens=9, remainder="drop"), 'Use remainder="pad"'),
        (lambda a: a.bucket_by_length("id", [4]), "not a list of numbers"),
        (lambda a: a.bucket_by_length("tokens", [9]).repeat(), r"\.repeat\(...\)\.bucket_by_length"),
        (lambda a: dc.concat(a, a.bucket_by_length("tokens", [9])), r"concat\(\[...\]\)\.bucket_by_length"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        list(build(dc.from_arrow(documents([1, 9]))))


def test_arrays_of_any_rank_are_padded_and_each_column_to_its_own_length(service):
    def speech(row):
        frames = LENGTHS[row["id"]]
        return {**row, "features": np.full((frames, 3), row["id"], np.float32), "text": np.arange(frames % 5)}

    bucketed = dc.range(40).map(speech).bucket_by_length({"features": LIMITS, "text": [2, 4, 4]}, pad={"text": -1})
    for batch in check_everywhere(bucketed, 3, service):
        assert (batch["features"].shape[1:], batch["text"].shape[1]) in [((4, 3), 2), ((16, 3), 4), ((40, 3), 4)]
        for i, features, text in zip(ids([batch]), batch["features"], batch["text"].tolist(), strict=False):
            assert (features[: LENGTHS[i]] == i).all() and not features[LENGTHS[i] :].any()
            assert text == [*range(LENGTHS[i] % 5), -1, -1, -1, -1][: len(text)]
    with dc.distribute(bucketed.batch(3, "pad"), service) as dataset:
        assert dataset.element_spec["features"] == dc.ArraySpec((3, None, 3), np.dtype("float32"))


def test_later_axes_are_learned_past_empty_rows_and_must_not_vary():
    boxes = [[]] * 100 + [[[1, 2], [3, 4], [5, 6]]]
    bucketed = dc.from_arrow(pa.table({"boxes": boxes})).bucket_by_length("boxes", [1, 2], truncate=True)
    batches = list(bucketed.batch(50))
    assert [batch["boxes"].shape for batch in batches] == [(50, 1, 2), (50, 1, 2), (1, 2, 2)]
    assert batches[-1]["boxes"].tolist() == [[[1, 2], [3, 4]]]
    uneven = dc.from_arrow(pa.table({"boxes": [[[1, 2], [3, 4]], [[1, 2, 3]]]}))
    with pytest.raises(dc.SchemaError, match=r"has the shape \(1, 3\) in 'boxes'"):
        list(uneven.bucket_by_length("boxes", [4]))


def test_a_row_beyond_the_last_bucket_is_named_or_skipped(rows, service):
    bucketed = rows.bucket_by_length("tokens", [4, 39])
    with pytest.raises(dc.SchemaError, match=rf"row ({'|'.join(map(str, np.flatnonzero(LENGTHS == 40)))}) of .*a.parq"):
        list(bucketed)
    with dc.distribute(bucketed.skip_errors(9).batch(8), service) as dataset:
        assert sorted(ids(dataset)) == np.flatnonzero(LENGTHS < 40).tolist()


def test_a_budget_of_tokens_sizes_each_batch_by_its_bucket(rows, service):
    rows = rows.take(40)
    batches = check_contract(
        rows.bucket_by_length("tokens", LIMITS, pad=-1).batch(tokens=250, remainder="pad"), service
    )
    assert sorted(ids(batches)) == sorted(ids(rows))
    assert {batch["tokens"].shape for batch in batches} <= {(62, 4), (15, 16), (6, 40)}
    originals = documents(LENGTHS)["tokens"].to_pylist()
    for batch in batches:
        assert {len(column) for column in batch.values()} == {len(batch["tokens"])}
        for i, tokens in zip(ids([batch]), batch["tokens"].tolist(), strict=False):
            assert tokens == (originals[i] + [-1] * 40)[: len(tokens)]
    kept = rows.bucket_by_length("tokens", LIMITS).batch(tokens=250)
    assert [batch["id"].tolist() for batch in kept] == [ids([batch]) for batch in batches]
    assert [batch["rows"] for batch in kept.map(lambda batch: {"rows": len(batch["tokens"])})] == [
        len(batch) for batch in kept.iterate(batch_format="arrow")
    ]


def test_a_budget_is_nearly_all_used():
    lengths, limits = np.random.default_rng(1).integers(1, 65, 20_000), [8, 16, 32, 64]
    batches = list(dc.from_arrow(documents(lengths)).bucket_by_length("tokens", limits).batch(tokens=512))
    assert np.take(limits, np.searchsorted(limits, lengths)).sum() > 0.98 * 512 * len(batches)
    assert sorted(ids(batches)) == list(range(20_000))


def test_consumers_of_a_budget_have_equal_shapes_and_resume_with_any_other(rows, service):
    seen, state = [], None
    for turn, (consumers, tokens, stop) in enumerate([(2, 80, 2), (3, 40, 1), (1, 130, 1), (2, 50, None)]):
        pipeline = rows.bucket_by_length("tokens", LIMITS).batch(tokens=tokens, remainder="pad")
        steps, state = coordinated_steps(service, pipeline, consumers, f"budget {turn}", state, stop)
        for step in steps:
            ((count, width),) = {batch["tokens"].shape for batch in step}
            assert count == tokens // width
            assert np.ptp([batch["_valid"].sum() for batch in step]) <= 1
            seen += ids(step)
    assert sorted(seen) == list(range(100))


def test_a_budget_in_a_shared_job_and_in_parallel_epochs(rows, service):
    pipeline = rows.bucket_by_length("tokens", LIMITS).batch(tokens=160)
    with dc.distribute(pipeline, service, job_name="one") as a, dc.distribute(pipeline, service, job_name="one") as b:
        first, second = side_by_side(ids, [a, b])
    assert sorted(first + second) == list(range(100))
    with dc.distribute(pipeline, service, "parallel_epochs") as dataset:
        assert sorted(ids(dataset)) == sorted([*range(100)] * 2)
        assert dataset.stats()["rows"] == 200
