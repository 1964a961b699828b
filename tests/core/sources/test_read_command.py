import subprocess

import pytest

from dataset_client.cli.read import _format_of
from tests.core.sources.writers import compress, write, write_format
from tests.support import DEADLINE, command


def read(*arguments):
    arguments = [command("dataset-client"), "read", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=DEADLINE)


def test_prints_the_schema_and_first_rows(tmp_path):
    path = write(tmp_path / "a.csv.gz", compress(b"Sales\nid,x\n007,1.5\n8,2\n", "gzip"))
    assert read(path, "--rows", 1, "--option", "skip_rows=1").stdout == "id: string\nx: double\n\nid='007'  x=1.5\n"
    refused = read(path)
    assert (refused.returncode, refused.stderr.count("\n"), "skip_rows=" in refused.stderr) == (1, 1, True)


def test_reads_everything_through_a_local_cluster(tmp_path):
    write_format(tmp_path, "tfrecord", [2000, 500])
    done = read(tmp_path, "--all")
    assert "2,500 rows" in done.stdout and "rows/s" in done.stdout, done.stderr


def test_format_from_names(tmp_path):
    assert _format_of(["train.tfrecord-00000-of-00008"]) == "tfrecord"
    assert _format_of(["a.b.JSONL.zst"]) == "json"
    with pytest.raises(ValueError, match="--format"):
        _format_of([str(write(tmp_path / "part-0", "x"))])
