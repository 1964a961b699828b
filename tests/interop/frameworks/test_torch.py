"""The IterableDataset in one process."""

import json
import pickle

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

import dataset_client as dc
from dataset_client.torch import IterableDataset, local_cluster
from tests.support import ids, run_script

ROWS = dc.range(50).filter(lambda row: row["id"] % 5).shuffle(seed=0)
TABLE = pa.table(
    {
        "id": [0, 1, 2**40],
        "flag": [True, False, True],
        "name": ["a", "b", None],
        "time": pa.array([1, 2, 3], pa.timestamp("ms")),
        "tokens": [[1, 2], [], [3]],
        "user": [{"age": 1.5}, {"age": 2.5}, {"age": 3.5}],
    }
)


def taken(batches):
    return ids({name: tensor.numpy() for name, tensor in batch.items()} for batch in batches)


@pytest.mark.parametrize("batch_format", ["numpy", "arrow"])
def test_columns_become_tensors(service, batch_format):
    with IterableDataset(dc.from_arrow(TABLE).batch(3), service=service, batch_format=batch_format) as dataset:
        assert isinstance(dataset, torch.utils.data.IterableDataset)
        assert len(dataset) == 1
        (batch,) = dataset
    assert batch.pop("name") == ["a", "b", None]
    expected = {
        "id": torch.tensor([0, 1, 2**40]),
        "flag": torch.tensor([True, False, True]),
        "time": torch.tensor([1, 2, 3]),
        "tokens": [torch.tensor(row, dtype=torch.int64) for row in ([1, 2], [], [3])],
        "user": {"age": torch.tensor([1.5, 2.5, 3.5], dtype=torch.float64)},
    }
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_images_of_different_sizes_and_padding(service):
    images = dc.range(3).map(
        lambda row: {"image": np.full((row["id"] + 1, 2), row["id"], np.uint8)},
        schema={"image": dc.RaggedTensorType(pa.uint8(), 2)},
    )
    with IterableDataset(images.batch(4, "pad"), service=service) as dataset:
        (batch,) = dataset
    assert [image.tolist() for image in batch["image"]] == [[[0, 0]], [[1, 1]] * 2, [[2, 2]] * 3, []]


def test_a_null_list_is_an_error(service):
    with IterableDataset(dc.from_arrow(pa.table({"tokens": [None, [1]]})).batch(2), service=service) as dataset:  # noqa: SIM117
        with pytest.raises(dc.SchemaError, match="'tokens' holds a null"):
            list(dataset)


def test_bfloat16_keeps_its_bits(service):
    bits = np.arange(1 << 16, dtype=np.uint16)  # every NaN and both infinities
    pipeline = dc.from_numpy({"bits": bits}).map_batches(lambda batch: {"x": batch["bits"].view(ml_dtypes.bfloat16)})
    with IterableDataset(pipeline.batch(len(bits)), service=service) as dataset:
        (batch,) = dataset
    assert batch["x"].dtype == torch.bfloat16
    np.testing.assert_array_equal(batch["x"].view(torch.uint16).numpy(), bits)


def test_tensors_move_to_the_device(service, caplog):
    with IterableDataset(dc.from_arrow(TABLE).batch(3), service=service, device="meta") as dataset:
        (batch,) = dataset
    assert {tensor.device.type for tensor in (batch["id"], batch["user"]["age"], *batch["tokens"])} == {"meta"}
    with IterableDataset(dc.range(3).batch(3), service=service, pin_memory=True) as dataset:
        (batch,) = dataset
    assert batch["id"].is_pinned() == torch.accelerator.is_available() != ("has no effect" in caplog.text)


def test_a_checkpoint_resumes_on_other_ranks(service, tmp_path):
    pipeline = ROWS.batch(global_size=6, remainder="pad")
    with IterableDataset(pipeline, service=service, prefetch=5) as dataset:
        dataset.set_epoch(3)
        batches = iter(dataset)
        seen = taken([next(batches), next(batches)])
        torch.save(dataset.state_dict(), tmp_path / "data.pt")
    assert json.loads(json.dumps(dataset.state_dict())) == torch.load(tmp_path / "data.pt")
    shares = []
    for index in range(2):
        with IterableDataset(pipeline, service=service, consumer_index=index, num_consumers=2) as dataset:
            dataset.load_state_dict(torch.load(tmp_path / "data.pt"))
            dataset.set_epoch(3)  # as a usual training loop does
            shares.append(list(dataset))
    rest = taken(batch for step in zip(*shares, strict=True) for batch in step)
    assert seen + rest == ids(pipeline.iterate(epoch=3))


@pytest.mark.parametrize(("pipeline", "batch_size"), [(ROWS.batch(8), None), (ROWS, 8)])
def test_a_dataloader_without_workers_gives_each_row_once(service, pipeline, batch_size):
    with IterableDataset(pipeline, service=service) as dataset:
        loader = DataLoader(dataset, batch_size=batch_size)
        for epoch in range(2):
            assert taken(loader) == ids(ROWS.iterate(epoch=epoch))


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataloader_with_workers_fails_at_once(tmp_path, start, connected):
    script = f"""
import dataset_client as dc
from dataset_client.torch import IterableDataset
from torch.utils.data import DataLoader

if __name__ == "__main__":
    dataset = IterableDataset(dc.range(100).map(lambda row: row).batch(10))
    if {connected}:
        unfinished = iter(dataset)
        next(unfinished)
    try:
        print(next(iter(DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="{start}"))))
    except (dc.DataServiceError, TypeError) as error:
        print(error)
    print(sum(len(batch["id"]) for batch in dataset))
"""
    *error, rows = run_script(tmp_path, script).stdout.splitlines()
    assert "num_workers=0" in "".join(error)
    assert rows == "100"


def test_it_can_be_sent_to_a_rank_before_it_connects(service):
    with pickle.loads(pickle.dumps(IterableDataset(ROWS.batch(8), service=service))) as dataset:
        assert taken(dataset) == ids(ROWS)


def test_a_rank_that_changes_is_an_error(service, monkeypatch, caplog):
    pipeline = ROWS.batch(8, "pad")
    with IterableDataset(pipeline, service=service) as early, IterableDataset(pipeline, service=service) as late:
        early.set_epoch(0)
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert taken(late) == ids(list(pipeline)[1::2])
        with pytest.raises(dc.ConflictError, match="rank 1 of 2, but the dataset was first used as rank 0 of 1"):
            iter(early)
    with pytest.raises(dc.DataServiceError, match="init_process_group"):
        local_cluster()
    with dc.distribute(pipeline, service) as private, IterableDataset(private) as dataset:
        assert taken(dataset) == ids(pipeline)
    assert "ranks may repeat each other's rows" in caplog.text


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("rows", {}, TypeError, "expected a pipeline"),
        (ROWS, {"device": "gpu"}, ValueError, "device='gpu'"),
        (ROWS, {"prefetch": 1.5}, TypeError, "prefetch"),
        (ROWS, {"consumer_index": 0}, TypeError, "num_consumers"),
        (ROWS, {"consumer_index": 2, "num_consumers": 2}, ValueError, "below num_consumers=2"),
    ],
)
def test_bad_arguments(source, options, error, message):
    with pytest.raises(error, match=message):
        IterableDataset(source, **options)
