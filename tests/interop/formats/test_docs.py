"""The source that docs/sources.md reads from S3, on moto's server."""

import pyarrow as pa
import pyarrow.parquet as pq

import dataset_client as dc
from tests.docs import pages
from tests.interop.formats.test_s3 import endpoint, s3  # noqa: F401


def test_sources(s3):  # noqa: F811
    table = pa.table({"day": ["2024-05-31", "2024-06-01"], "label": [0, 1], "ad": ["old", "new"], "other": [1, 2]})
    pq.write_to_dataset(table, "bucket/clicks", ["day"], filesystem=s3)
    with dc.distribute(pages.run("docs/sources.md", "Sources").clicks) as dataset:
        assert list(dataset) == [{"label": 1, "ad": "new"}]
