"""What travels with a function."""

import os
import threading

import numpy as np
import pytest

import dataset_client as dc
from dataset_core.plan import shipping
from dataset_core.plan.parcel import Parcel

LOCKS = {"a": [threading.Lock()]}


def rows_of(packed):
    with shipping.unpacked(Parcel.of(bytearray(packed.plan)), packed.python_version, "", alone=False) as plan:
        return list(dc.Pipeline(plan))


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[100:, ::-2], lambda a: np.asarray(a).T])
def test_a_memmap_travels_as_its_path(view, tmp_path):
    values = np.arange(300_000).reshape(-1, 6)
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", values.dtype, values.shape)
    mapped[:] = values
    captured = view(mapped)
    packed = shipping.pack(dc.range(1).map(lambda row: {"x": captured}).plan)
    assert packed.ByteSize() < 10_000
    (row,) = rows_of(packed)
    assert np.array_equal(row["x"], view(values)) and np.array_equal(mapped, values)
    os.remove(tmp_path / "a.npy")
    with pytest.raises(dc.ShippingError, match=r"a\.npy, which is missing here"):
        rows_of(packed)


def test_a_memmap_that_differs_from_its_file_travels_as_bytes(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(3))
    private = np.load(tmp_path / "a.npy", "c")
    private[0] = 1
    computed = np.load(tmp_path / "a.npy", "r") + 2
    (row,) = rows_of(shipping.pack(dc.range(1).map(lambda row: {"a": private, "b": computed}).plan))
    assert [each.tolist() for each in row.values()] == [[1, 0, 0], [2, 2, 2]]


class Model:
    def __init__(self):
        self.guard = threading.Lock()

    def __call__(self, row):
        return row


def closure(held):
    return lambda row: held and row


@pytest.mark.parametrize(
    ("function", "holder"),
    [
        (lambda row: LOCKS and row, "`LOCKS`"),
        (Model(), "`guard`, an attribute of Model,"),
        (closure(threading.Lock()), "`held`, a variable of closure.<locals>.<lambda>,"),
    ],
)
def test_a_pickling_error_names_the_object_and_its_module(function, holder):
    with pytest.raises(dc.ShippingError, match=f"map.*lock is held by {holder} in the module '{__name__}'"):
        shipping.pack(dc.range(1).map(function).plan)


def test_a_worker_whose_numpy_cannot_load_the_plan_says_so(monkeypatch):
    table = np.arange(3)
    with monkeypatch.context() as patch:
        patch.setattr(np, "__version__", "9.0.0")
        packed = shipping.pack(dc.range(1).map(lambda row: {"x": table}).plan)
    packed.plan = packed.plan.replace(b"core.numeric", b"gone.numeric")
    with pytest.raises(dc.ShippingError, match=rf"worker's NumPy {np.__version__} is incompatible.*NumPy 9\.0\.0"):
        rows_of(packed)
