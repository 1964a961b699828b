"""Finding a source's earlier files among today's."""

import json
import random

import numpy as np
import pytest

from dataset_core.checkpoints import sketches
from dataset_core.plan.catalog import Files


def listed(old, new, folder="/data/", dated=False):
    names = sorted([*old, *new])
    dates = np.array([dated and name in new for name in names], np.int64)
    return Files([(folder + name).encode() for name in names], ["1"] * len(names), dates, np.arange(len(names) + 1))


def random_names(count, prefix=""):
    rng = random.Random(f"{count} {prefix}")
    return {f"{prefix}{rng.getrandbits(64):016x}" for _ in range(count)}


@pytest.mark.parametrize(
    ("old", "new", "dated", "found"),
    [
        (random_names(100_000), random_names(64), False, True),
        (random_names(64), random_names(3000), False, True),
        (random_names(1000), random_names(900), True, True),
        (random_names(1000), random_names(900, "8/"), False, True),
        (random_names(1000, "8/"), random_names(900), False, True),
        (random_names(1000), random_names(900), False, False),
    ],
    ids=["few added", "few before", "newest", "together", "a folder that gained neighbours", "none of those"],
)
def test_a_small_sketch_finds_the_earlier_files(old, new, dated, found):
    saved = sketches.sketch(listed(old, ()), np.arange(len(old)))
    assert len(json.dumps(saved)) < 500
    now = listed(old, new, dated=dated)
    chosen = sketches.find(saved, now, np.arange(len(now.names)))
    assert chosen is None if not found else [now.names[i] for i in chosen] == listed(old, ()).names


def test_the_folder_may_move_but_no_file_may_be_missing():
    old = random_names(200)
    saved, moved = sketches.sketch(listed(old, ()), np.arange(200)), listed(old, {"new"}, "s3://bucket/copy/")
    assert len(sketches.find(saved, moved, np.arange(201))) == 200
    assert sketches.find(saved, moved, np.arange(1, 201)) is None
