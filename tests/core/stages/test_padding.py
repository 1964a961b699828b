"""padded_batch."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from tests.contract import check_contract
from tests.core.stages.helpers import coordinated_steps, documents
from tests.support import ids


def example(i):
    rng = np.random.default_rng(i)
    frames, boxes, height, width = rng.integers([1, 0, 1, 1], [9, 3, 6, 6])
    return {
        "id": i,
        "features": rng.random((frames, 5), np.float32),
        "boxes": rng.integers(1, 9, (boxes, 4), np.int16),
        "image": rng.integers(1, 255, (height, width, 3), np.uint8),
        "flags": np.ones(frames, bool),
    }


EXAMPLES = dc.range(22).map(lambda row: example(row["id"]))
VARYING = ["features", "boxes", "image", "flags"]


def stacked(arrays, shape, pad=0):
    grown = [np.pad(a, [(0, n - m) for n, m in zip(shape, a.shape, strict=True)], constant_values=pad) for a in arrays]
    return np.stack(grown)


def test_every_axis_is_padded_to_the_batchs_longest(service):
    for batch in check_contract(EXAMPLES.shuffle().padded_batch(4, pad={"boxes": -1}), service, expected=range(22)):
        assert list(batch) == ["id", *VARYING, *(f"{name}_length" for name in VARYING)]
        for name in VARYING:
            arrays = [example(i)[name] for i in batch["id"]]
            expected = stacked(arrays, np.max([array.shape for array in arrays], axis=0), -(name == "boxes"))
            np.testing.assert_array_equal(batch[name], expected, strict=True)
            assert batch[f"{name}_length"].tolist() == list(map(len, arrays))
            assert batch[name].flags.writeable


def test_fixed_sizes_and_multiples(service):
    pipeline = EXAMPLES.padded_batch(
        11, shapes={"boxes": (3, 4), "image": (None, -1, 3)}, multiple={"features": 3, "image": (4, 4)}
    )
    with dc.distribute(pipeline, service) as dataset:
        shapes = {name: dataset.element_spec[name].shape for name in VARYING[:3]}
        assert shapes == {"features": (11, None, None), "boxes": (11, 3, 4), "image": (11, None, None, 3)}
        batch, _ = dataset
    for name, shape in [("features", (9, 5)), ("boxes", (3, 4)), ("image", (8, 8, 3))]:
        np.testing.assert_array_equal(batch[name], stacked([example(i)[name] for i in range(11)], shape), strict=True)
    assert batch["image_shape"].tolist() == [list(example(i)["image"].shape) for i in range(11)]
    with dc.distribute(pipeline, service, batch_format="arrow") as dataset:
        assert [each.schema for each in dataset] == [dataset.schema] * 2


def test_nested_lists_nulls_strings_and_times():
    second = pa.timestamp("s", "UTC")
    table = pa.table(
        {
            "letters": [[[1], [2, 3]], None, [[], [4], None]],
            "words": [["a"], [], ["b", "c"]],
            "times": pa.array([[1, 2], [3], []], pa.list_(second)),
            "pairs": pa.array([[1, 2]] * 3, pa.list_(pa.int8(), 2)),
            "records": [[{"a": 1}], [], []],
        }
    )
    (batch,) = dc.from_arrow(table).padded_batch(3, shapes={"pairs": 3}, pad=9)
    assert batch["letters"].tolist() == [[[1, 9], [2, 3], [9, 9]], [[9, 9]] * 3, [[9, 9], [4, 9], [9, 9]]]
    assert batch["letters_length"].tolist() == [2, 0, 3]
    assert batch["words"].tolist() == [["a", ""], ["", ""], ["b", "c"]]
    assert batch["times"].astype(int).tolist() == [[1, 2], [3, 9], [9, 9]]
    assert batch["pairs"].tolist() == [[1, 2, 9]] * 3
    assert batch["records"].tolist() == [[{"a": 1}], [], []]


def test_the_fields_of_structs_are_padded_too(service):
    rows = EXAMPLES.map(lambda row: {"target": {"id": row["id"], "more": {"boxes": row["boxes"]}}})
    with dc.distribute(rows.padded_batch(11, shapes={"target.more.boxes": (2, 4)}, pad=-1), service) as dataset:
        assert dataset.element_spec["target"]["more"]["boxes"].shape == (11, 2, 4)
        batch, _ = dataset
    boxes = [example(i)["boxes"] for i in batch["target"]["id"]]
    np.testing.assert_array_equal(batch["target"]["more"]["boxes"], stacked(boxes, (2, 4), -1), strict=True)
    assert batch["target"]["more"]["boxes_length"].tolist() == list(map(len, boxes))
    assert next(iter(rows.padded_batch(11)))["target"]["more"]["boxes"].shape == (11, 2, 4)
    with pytest.raises(dc.SchemaError, match=r"\(2, 4\) in 'target.more.boxes'"):
        list(rows.padded_batch(11, shapes=1))


def test_a_consumer_that_gets_only_fillers_has_the_later_axes(service):
    pipeline = EXAMPLES.take(5).select("id", "features", "boxes").padded_batch(2, "pad")
    steps, _ = coordinated_steps(service, pipeline, 2, "fillers")
    assert ids(steps[1]) == [4]
    assert (steps[1][1]["features"].shape, steps[1][1]["boxes"].shape) == ((2, 1, 5), (2, 1, 4))
    assert steps[1][1]["features_length"].tolist() == [0, 0]


def test_a_function_and_a_select_see_padded_batches(service):
    pipeline = EXAMPLES.padded_batch(8).map(lambda batch: {**batch, "x": batch["features"].swapaxes(1, 2)}).select("x")
    with dc.distribute(pipeline, service) as dataset:
        for batch, plain in zip(dataset, EXAMPLES.padded_batch(8), strict=True):
            np.testing.assert_array_equal(batch["x"], plain["features"].swapaxes(1, 2))


def test_it_pads_the_columns_that_buckets_leave():
    bucketed = EXAMPLES.bucket_by_length("features", [4, 8])
    batches = list(bucketed.padded_batch(tokens=16, shapes={"boxes": 2}))
    assert sorted(ids(batches)) == list(range(22))
    for batch in batches:
        assert batch["features"].size <= 16 * 5
        for name in VARYING:
            expected = stacked([example(i)[name] for i in batch["id"]], batch[name].shape[1:])
            np.testing.assert_array_equal(batch[name], expected)
        assert batch["flags"].shape[1] == batch["flags_length"].max()


def test_large_batches_are_aligned_and_whole(service):
    pipeline = dc.from_arrow(documents(np.arange(0, 6000, 101))).padded_batch(7, pad=-1)
    with dc.distribute(pipeline, service) as dataset:
        batches = [batch["tokens"] for batch in dataset]
    assert {tokens.ctypes.data % 64 for tokens in batches if tokens.nbytes >= 1 << 14} == {0}
    rows = np.split(np.arange(1, 1 + 101 * 59 * 30), np.arange(0, 6000, 101).cumsum()[:-1])
    for number, tokens in enumerate(batches):
        np.testing.assert_array_equal(tokens, stacked(rows[7 * number :][:7], tokens.shape[1:], -1))


def test_a_row_beyond_its_shape_is_named_or_skipped(service, tmp_path):
    pq.write_table(documents([2] * 70 + [9, 2]), tmp_path / "long.parquet")
    rows, seen = dc.read_parquet(tmp_path), []
    message = r"row 70 of .*long.parquet.* has the shape \(9,\) in 'tokens', which does not fit \(8,\)"
    with (
        pytest.raises(dc.SchemaError, match=message),
        dc.distribute(rows.padded_batch(7, shapes=8), service) as dataset,
    ):
        seen.extend(dataset)
    assert ids(seen) == list(range(70))
    with dc.distribute(rows.shuffle().skip_errors(1).padded_batch(7, shapes=8), service) as dataset:
        assert sorted(ids(dataset)) == [*range(70), 71]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a: a.padded_batch(2, shapes={"token": 4}), "no column 'token'"),
        (lambda a: a.padded_batch(2, shapes={"id": 4}), "not a list of numbers"),
        (lambda a: a.padded_batch(2, shapes={"tokens": (4, 4)}), r"have 1 axes, and \(4, 4\) has more"),
        (lambda a: a.padded_batch(2, shapes=[4]), "one size, or a dict"),
        (lambda a: a.padded_batch(2, multiple=0), "at least 1, got 0"),
        (lambda a: a.padded_batch(2, pad=0.5), "pad=0.5 does not fit"),
        (lambda a: a.padded_batch(2, pad={"id": 1}), "the columns to pad are"),
        (lambda a: a.map(lambda row: {**row, "tokens_length": 1}).padded_batch(2), "exists already"),
        (lambda a: a.batch(2).padded_batch(2, shapes=9), "cannot follow `batch`"),
        (lambda a: a.padded_batch(2).fill_null(0), "Write it before `batch`"),
        (lambda a: a.bucket_by_length("tokens", [9]).padded_batch(2, shapes={"tokens": 9}), "leave it out here"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(build(dc.from_arrow(documents([1, 9]))))
