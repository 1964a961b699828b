"""For random nested schemas: rows are what `to_pylist` gives, and functions that change nothing change nothing."""

import os
import random

import numpy as np
import pyarrow as pa
import pytest

import dataset_client as dc
from dataset_core.sources.memory import TableSource
from tests.core.values.tables import draw_table, python

SEEDS = range(int(os.environ.get("SCHEMA_SEEDS", "16")))
IDENTITIES = {
    "map": lambda p: p.map(lambda row: row).map(lambda row: {**row}),
    "flat_map": lambda p: p.flat_map(lambda row: [row]),
    "filter": lambda p: p.filter(lambda row: True),
    "map_batches": lambda p: p.map_batches(lambda batch: {**batch}, batch_size=7),
}


def read(table):
    return dc.Pipeline.from_source(TableSource.of(table))


def table_of(pipeline):
    table = pa.Table.from_batches(pipeline.batch(16).iterate(batch_format="arrow"))
    table.validate(full=True)
    return table


def check_lists_of_structs(value, kind):
    if value is not None and pa.types.is_struct(kind):
        for field in kind:
            check_lists_of_structs(value[field.name], field.type)
    elif value is not None and kind.num_fields and not pa.types.is_map(kind):
        assert type(value) is (list if pa.types.is_struct(kind.value_type) else np.ndarray)
        for each in value:
            check_lists_of_structs(each, kind.value_type)


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_and_identities(seed):
    table = draw_table(random.Random(seed))
    source, expected, seen = read(table), python(table.to_pylist()), {}
    rows = list(source.filter(lambda row: seen.setdefault(row["id"], row)))
    assert python(rows) == python([seen[i] for i in range(len(table))]) == expected
    for row in rows:
        check_lists_of_structs(row, pa.struct(table.schema))
    for name, identity in IDENTITIES.items():
        result = table_of(identity(source))
        assert result.schema == table.schema, name
        assert python(result.to_pylist()) == expected, name


def masked(column, mask):
    return {name: masked(each, mask) for name, each in column.items()} if isinstance(column, dict) else column[mask]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mask_keeps_rows_and_types(seed):
    table = draw_table(random.Random(seed), nulls=0)
    result = table_of(read(table).map_batches(lambda batch: masked(batch, batch["id"] % 3 > 0)))
    assert result.schema == table.schema
    assert python(result.to_pylist()) == python([row for row in table.to_pylist() if row["id"] % 3])
