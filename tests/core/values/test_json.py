"""Columns of irregular JSON values."""

import json

import pyarrow as pa
import pytest

import dataset_client as dc

VALUES = [1, "a\ud800", None, {"k": [1, {}]}, [1, "b"], 2**70, 0.5, True, {}, []]
TEXTS = pa.array([None if value is None else json.dumps(value) for value in VALUES], pa.json_())
TABLE = pa.table(
    {
        "top": TEXTS,
        "field": pa.StructArray.from_arrays([TEXTS], ["v"]),
        "listed": pa.ListArray.from_arrays(range(len(VALUES) + 1), TEXTS),
    }
)


@pytest.mark.parametrize("stage", ["map", "map_batches", "filter"])
def test_json_is_parsed_at_any_depth_and_may_be_passed_along(stage, service):
    pipeline = getattr(dc.from_arrow(TABLE), stage)(lambda data: data)
    with dc.distribute(pipeline, service) as dataset:
        rows = [(row["top"], row["field"]["v"], row["listed"][0]) for row in dataset]
    assert rows == [(value,) * 3 for value in VALUES]
    (batch,) = pipeline.batch(len(VALUES))
    assert batch["top"].tolist() == batch["field"]["v"].tolist() == VALUES
    assert next(pipeline.batch(len(VALUES)).iterate(batch_format="arrow")).schema == TABLE.schema


def test_json_may_be_changed_or_declared():
    changed = dc.from_arrow(TABLE).map(lambda row: {"top": [row["top"], "x"]})
    assert [row["top"] for row in changed] == [[value, "x"] for value in VALUES]
    declared = dc.range(len(VALUES)).map(lambda row: {"v": VALUES[row["id"]]}, schema={"v": pa.json_()})
    assert [row["v"] for row in declared] == VALUES


def test_text_that_is_not_json_is_an_error():
    with pytest.raises(dc.SchemaError, match="'v' has the type JSON"):
        list(dc.from_arrow(pa.table({"v": pa.array(["1", "2,3"], pa.json_())})))
