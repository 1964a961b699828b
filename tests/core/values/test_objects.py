"""Objects that Arrow has no type for, between row functions."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import dataset_client as dc


@dataclass
class Point:
    n: int


def picture(n):
    return Image.new("P" if n % 2 else "RGB", (2 + (n == 101), 2), n)


def item(n):
    return {"id": n, "image": picture(n), "more": {"point": Point(n), "ids": [n, 1], "gap": None if n % 2 else 1}}


def look(row):
    more = row["more"]
    assert (row["image"], more["point"]) == (picture(row["id"]), Point(row["id"]))
    assert isinstance(more["ids"], np.ndarray)
    return {"id": row["id"], "gap": more["gap"]}


class Items:
    def __len__(self):
        return 200

    def __getitem__(self, n):
        return item(n)


SOURCES = {
    "map": lambda: dc.range(200).map(lambda row: item(row["id"])),
    "flat_map": lambda: dc.range(100).flat_map(lambda row: map(item, [2 * row["id"], 2 * row["id"] + 1])),
    "indexable": lambda: dc.from_indexable(Items()).shuffle(),
    "generator": lambda: dc.from_generator(lambda: map(item, range(200))).shuffle(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_objects_reach_the_next_row_function(source, service):
    between = SOURCES[source]().select("more", "image", "id").fill_null(0).filter(lambda row: row["image"].width == 2)
    with dc.distribute(between.map(lambda row: row).map(look), service) as dataset:
        assert sorted(row["id"] for row in dataset) == [n for n in range(200) if n != 101]


def test_a_generators_image_is_an_array_for_all_else():
    def pictures():
        return ({"image": picture(2 * n)} for n in range(100))

    for pipeline in (dc.from_generator(pictures), dc.from_generator(pictures).filter(lambda row: row["image"].mode)):
        (batch,) = pipeline.batch(100)
        assert batch["image"].tolist() == [np.asarray(row["image"]).tolist() for row in pictures()]


@pytest.mark.parametrize("source", ["map", "flat_map", "indexable"])
def test_an_image_is_an_array_for_all_else(source):
    kept = SOURCES[source]().select("image", "id").filter(lambda row: row["image"].mode == "RGB")
    for pipeline in (kept, kept.map_batches(lambda batch: {"image": batch["image"] + 0, "id": batch["id"]})):
        (batch,) = pipeline.batch(100)
        assert batch["image"].tolist() == [np.asarray(picture(n)).tolist() for n in batch["id"].tolist()]
    with pytest.raises(dc.SchemaError, match="'more' cannot be stored"):
        list(SOURCES[source]().select("more").filter(lambda row: True))


def test_what_passes_between_maps_need_not_pickle_or_keep_one_type():
    lock = threading.Lock()
    made = dc.range(500).map(
        lambda row: {"lock": lock, "x": np.ones((2, 2 + (row["id"] == 101))), "n": [0.5 if row["id"] == 300 else 1]}
    )
    rows = made.map(lambda row: {"sum": float(row["x"].sum() * row["n"].sum()), "same": row["lock"] is lock})
    assert list(rows) == [{"sum": {101: 6, 300: 2}.get(n, 4), "same": True} for n in range(500)]


def test_dicts_keep_their_own_keys_between_maps():
    made = dc.range(9).map(lambda row: {"turns": [{"text": "a"}, {"text": "b", "tool": "c"}]})
    assert list(made.map(lambda row: {"keys": sum(map(len, row["turns"]))})) == [{"keys": 3}] * 9


def test_fill_null_reaches_a_column_that_is_held():
    made = dc.range(500).map(lambda row: {"x": {100: 0.5, 101: None}.get(row["id"], 1)}).fill_null(7)
    assert [row["x"] for row in made.map(lambda row: {"x": float(row["x"])})][99:102] == [1, 0.5, 7]


def test_none_from_getitem_is_named_and_may_be_skipped():
    source = dc.from_indexable([None if n == 50 else (n, n) for n in range(100)], ["id", "label"])
    with pytest.raises(dc.UserFunctionError, match="returned None for index 50"):
        list(source)
    assert [row["id"] for row in source.skip_errors(1)] == [n for n in range(100) if n != 50]
