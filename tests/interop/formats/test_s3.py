"""Reading from moto's S3 server on loopback, through worker processes."""

import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from tests.core.sources.writers import FORMATS, rows_of, write, write_format
from tests.support import ids

# In a process of its own, since some calls of pyarrow hold the GIL while they wait for the server.
SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
server.stop()
"""


@pytest.fixture(scope="module")
def endpoint():
    with subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


@pytest.fixture(scope="module")
def s3(endpoint):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        keys = {"access_key": "test", "secret_key": "test", "region": "us-east-1"}
        filesystem = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True, **keys)
        filesystem.create_dir("bucket")
        environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        yield filesystem


def upload(folder, s3, prefix):
    for path in folder.rglob("*.*"):
        with s3.open_output_stream(f"bucket/{prefix}/{path.relative_to(folder)}", compression=None) as stream:
            stream.write(path.read_bytes())


def test_every_format(s3, tmp_path):
    for suffix in FORMATS:
        read, key, expected = write_format(tmp_path / suffix, suffix, [30, 0, 12])
        upload(tmp_path / suffix, s3, f"a b/{suffix}")
        pipeline = read(f"s3://bucket/a b/{suffix}", filesystem=s3).shuffle().batch(16)
        with dc.distribute(pipeline) as dataset:
            found = ids(dataset, key)
        assert found == ids(pipeline, key) and sorted(found) == sorted(expected), suffix


def test_a_uri_with_settings_from_the_environment(s3, tmp_path):
    write_format(tmp_path, "jsonl", [5, 5])
    upload(tmp_path, s3, "plain")
    with dc.distribute(dc.read_json("s3://bucket/plain/*.jsonl")) as dataset:
        assert ids(dataset) == list(range(10))


def test_partitions_and_folders(s3, tmp_path):
    pq.write_to_dataset(pa.table({"id": range(9), "k": [0, 1, 2] * 3}), "bucket/hive", ["k"], filesystem=s3)
    assert ids(dc.read_parquet("bucket/hive", filter=[("k", "=", 1)], filesystem=s3)) == [1, 4, 7]
    write(tmp_path / "cat/1.jpg", "c")
    write(tmp_path / "dog/1.jpg", "d")
    upload(tmp_path, s3, "pets")
    rows = rows_of(dc.read_files("bucket/pets", labels=True, filesystem=s3))
    assert [(row["bytes"], row["label"]) for row in rows] == [(b"c", 0), (b"d", 1)]
    with pytest.raises(dc.SourceError, match="bucket/absent does not exist"):
        rows_of(dc.read_csv("bucket/absent", filesystem=s3))


@pytest.mark.parametrize("file_format", ["parquet", "arrow"])
def test_a_snapshot(s3, file_format):
    path, options = f"s3://bucket/saved/{file_format}", {"format": file_format, "filesystem": s3, "progress": False}
    pipeline = dc.range(8).map(lambda row: row)
    assert dc.save(pipeline, path, **options) == dc.save(pipeline, path, **options) == 8
    assert dc.save(dc.range(5), path, overwrite=True, **options) == 5
    assert ids(dc.load(path, filesystem=s3)) == list(range(5))
