"""What docs/sources.md says of the Hugging Face Hub and of ArrayRecord, with the real libraries."""

from pathlib import Path

from array_record.python.array_record_data_source import ArrayRecordDataSource
from array_record.python.array_record_module import ArrayRecordWriter
from huggingface_hub import hf_hub_download

import dataset_client as dc
from tests.support import DEADLINE, ids


def test_a_path_on_the_hub(cluster):
    lines = Path(hf_hub_download("openai-community/gpt2", "merges.txt")).read_text("utf-8").splitlines()
    cluster.worker(processes=1)
    pipeline = dc.read_text("hf://openai-community/gpt2@main/merges.txt").batch(4096)
    with dc.distribute(pipeline, cluster.target, timeout=DEADLINE) as dataset:
        assert ids(dataset, "text") == lines


def test_array_record(tmp_path, cluster):
    paths, records = [str(tmp_path / f"{n}.array_record") for n in (0, 1)], [b"%03d\0" % n for n in range(100)]
    for path, part in zip(paths, (records[:30], records[30:]), strict=True):
        writer = ArrayRecordWriter(path, "group_size:1")
        for record in part:
            writer.write(record)
        writer.close()
    cluster.worker(processes=1)
    pipeline = dc.from_indexable(ArrayRecordDataSource(paths)).shuffle().batch(16)
    with dc.distribute(pipeline, cluster.target, timeout=DEADLINE) as dataset:
        found = ids(dataset, "data")
    assert sorted(found) == records != found
