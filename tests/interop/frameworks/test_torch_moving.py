"""Moving batches to a device, with a stand-in for CUDA whose copies happen as late as its rules allow."""

import contextlib
import io
import threading

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch

import dataset_client as dc
from dataset_client.torch import IterableDataset, moving


class Cuda:
    def __init__(self):
        self.pending, self.threads, self.recorded = [], set(), set()
        self.copies = self.allocations = 0
        self.current = Stream(self)

    def called(self):
        self.threads.add(threading.current_thread())
        return self

    def copy(self, source, device, non_blocking=False):
        assert non_blocking
        self.called().pending.append((target := torch.full_like(source, 255), source))
        self.copies += 1
        return target


class Stream:
    def __init__(self, cuda):
        self.cuda = cuda.called()

    def record_event(self):
        return Event(self.cuda.called())

    def wait_event(self, event):
        event.synchronize()


class Event:
    def __init__(self, cuda):
        self.cuda, self.copies, cuda.pending = cuda, cuda.pending, []

    def synchronize(self):
        self.cuda.called()
        while self.copies:
            torch.Tensor.copy_(*self.copies.pop())


@pytest.fixture
def cuda(monkeypatch):
    cuda, allocate = Cuda(), moving.DevicePath.allocate

    def counted(path, size):
        cuda.called().allocations += 1
        return allocate(path, size)

    def record_stream(tensor, stream):
        cuda.called().recorded.add((tensor.untyped_storage().data_ptr(), stream))

    monkeypatch.setattr("dataset_client.torch.dataset.path_to", lambda *_: moving.CudaPath(torch.device("cpu")))
    monkeypatch.setattr(moving.DevicePath, "allocate", counted)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(cuda))
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: cuda.called().current)
    monkeypatch.setattr(torch.Tensor, "to", lambda *arguments, **options: cuda.copy(*arguments, **options))
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    return cuda


def columns(batch):
    ids = batch["id"]
    return {
        "id": ids,
        "x": np.repeat(ids[:, None], 3, axis=1).astype(np.float32),
        "half": (ids % 7).astype(ml_dtypes.bfloat16),
        "user": {"odd": ids % 2 == 1, "name": ids.astype(str)},
        "tokens": [list(range(number % 4)) for number in ids],
    }


ROWS = dc.range(5003).map_batches(columns).batch(5)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_many_batches_move_at_once_from_a_few_buffers_and_only_the_trainers_thread_calls_the_device(
    service, cuda, prefetch
):
    with IterableDataset(ROWS, service=service, device="cuda", prefetch=prefetch) as dataset:
        batches = list(dataset)
    assert cuda.threads == {threading.current_thread()}
    assert cuda.copies < len(batches) / 2 and cuda.allocations < cuda.copies / 4
    for number, batch in enumerate(batches):
        ids = list(range(5003))[5 * number :][:5]
        assert batch["id"].tolist() == ids and batch["x"].tolist() == [[each] * 3 for each in ids]
        assert batch["half"].dtype == torch.bfloat16 and batch["half"].tolist() == [each % 7 for each in ids]
        assert batch["user"]["odd"].tolist() == [each % 2 == 1 for each in ids]
        assert batch["user"]["name"] == list(map(str, ids))
        assert [row.tolist() for row in batch["tokens"]] == [list(range(each % 4)) for each in ids]
        assert batch["x"].is_contiguous() and not batch["x"].data_ptr() % 64
    assert len(batches) == 1001


def test_a_batch_is_safe_on_the_stream_that_is_current_when_it_is_taken(service, cuda):
    with IterableDataset(ROWS, service=service, device="cuda") as dataset:
        batches = iter(dataset)
        for number in range(20):
            cuda.current = Stream(cuda)
            ids = next(batches)["id"]
            assert ids[0] == 5 * number and (ids.untyped_storage().data_ptr(), cuda.current) in cuda.recorded


def test_batches_that_moved_together_can_be_changed_and_saved_apart(service, cuda):
    with IterableDataset(ROWS.select("id", "x"), service=service, device="cuda") as dataset:
        first, second, *_ = dataset
    loss = (first["x"] * (weight := torch.ones(3, requires_grad=True))).sum()
    second["x"].zero_(), first["id"].zero_()
    loss.backward()
    assert weight.grad.tolist() == [10] * 3
    torch.save(second, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))["id"].tolist() == [5, 6, 7, 8, 9]


def test_the_position_is_that_of_the_last_batch_taken_although_more_have_moved(service, cuda):
    with IterableDataset(ROWS, service=service, device="cuda") as dataset:
        batches = iter(dataset)
        next(batches), next(batches)
        state = dataset.state_dict()
        dataset.skip(3)
        assert next(batches)["id"][0] == 25
        dataset.load_state_dict(state)
        with pytest.raises(dc.DataServiceError, match="load_state_dict"):
            next(batches)
        assert next(iter(dataset))["id"][0] == 10


def test_the_batches_before_one_that_cannot_be_tensors_arrive(service, cuda):
    rows = dc.from_arrow(pa.table({"tokens": [[1], [2], [3], [4], [5], None]})).batch(2)
    with IterableDataset(rows, service=service, device="cuda") as dataset:
        batches = iter(dataset)
        assert [int(row) for _ in range(2) for row in next(batches)["tokens"]] == [1, 2, 3, 4]
        with pytest.raises(dc.SchemaError, match="holds a null"):
            next(batches)
