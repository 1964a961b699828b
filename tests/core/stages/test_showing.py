"""What a pipeline shows of itself."""

import numpy as np
import pyarrow as pa

import dataset_client as dc
from tests.core.stages.helpers import same
from tests.support import write_ids


def test_the_schema_is_the_datasets(service):
    pipeline = dc.range(9).map(lambda row: {"x": np.float32(row["id"])}).batch(4, "pad")
    with dc.distribute(pipeline, service) as dataset:
        assert pipeline.schema == dataset.schema == pa.schema([("x", pa.float32()), ("_valid", pa.bool_())])


def test_head_is_a_table_of_the_first_rows():
    endless = dc.range(4).repeat()
    assert endless.head().to_pydict() == endless.batch(3).head().to_pydict() == {"id": [0, 1, 2, 3, 0]}
    assert dc.range(2).head(9).to_pydict() == {"id": [0, 1]}
    assert endless.head(0).schema == dc.range(0).head().schema == endless.schema
    widening = dc.range(4).batch(2).map(lambda batch: {"x": np.ones((2, batch["id"][1]), np.int8)})
    assert widening.head(3).to_pydict() == {"x": [[1], [1], [1, 1, 1]]}
    assert widening.schema.names == ["x"]


def test_the_repr_has_paths_and_functions_and_no_secret(tmp_path):
    write_ids(tmp_path / "a", [1])
    pipeline = dc.read_parquet(tmp_path / "a").shuffle(3).map(same).skip_errors(2).batch(4)
    assert repr(pipeline) == (
        f"<Pipeline read_parquet({tmp_path}/a).shuffle(seed=3).map(same).batch(4, remainder='keep').skip_errors(2)>"
    )
    mixed = repr(dc.mix([dc.read_json("https://me:secret@localhost/a.json"), dc.range(3).filter(lambda _: True)]))
    assert "localhost/a.json" in mixed and "filter(<lambda>) at test_showing.py:" in mixed and "secret" not in mixed
