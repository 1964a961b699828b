"""The files and functions that the docs say a reader has. It imports no framework."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS = 10_000
SLOPE = 2.0


@pytest.fixture
def as_a_reader(service, tmp_path, monkeypatch):
    """An empty folder, and a default service, which spares each test the start of a local cluster."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATASET_SERVICE_ADDRESS", service)


def write_table(folder, **columns):
    Path(folder).mkdir(parents=True)
    pq.write_table(pa.table(columns), Path(folder, "0.parquet"))


def write_clicks():
    """The label is a multiple of the feature, so that a model of one weight shows whether it was trained."""
    count = np.arange(ROWS) % 5
    write_table("clicks", count=count, label=(SLOPE * np.log1p(count)).astype(np.float32))


def write_impressions():
    item = np.arange(ROWS) % 50
    write_table("impressions", item=item, history=[[each] * (each % 3) for each in item], clicked=item % 2 * 1.0)


def featurize(batch):
    return {"dense": np.log1p(batch["count"]).astype(np.float32), "label": batch["label"]}
