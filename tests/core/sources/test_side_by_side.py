"""A remote store is asked for several things at once. Each meeting here would break if it were asked in turn."""

import threading

import fsspec
import pyarrow.fs
import pytest

import dataset_client as dc
from dataset_core.compute.bundles import bundled, source_of
from tests.core.sources.writers import write
from tests.support import ids


class Meeting(pyarrow.fs.FSSpecHandler):
    """The first openings of files wait for each other."""

    def __init__(self):
        super().__init__(fsspec.filesystem("file"))
        self.expect(0)

    def expect(self, count):
        self.barrier, self.places = threading.Barrier(count or 1, timeout=30), threading.Semaphore(count)

    def open_input_file(self, path):
        if self.places.acquire(blocking=False):
            self.barrier.wait()
        return super().open_input_file(path)


def test_the_inputs_of_a_mix_are_described_at_once(tmp_path):
    (handler := Meeting()).expect(3)
    store = pyarrow.fs.PyFileSystem(handler)
    inputs = [dc.read_text(write(tmp_path / f"{name}.txt", f"{name}1\n{name}2"), filesystem=store) for name in "abc"]
    assert ids(dc.mix(inputs), "text") == ["a1", "b1", "c1", "a2", "b2", "c2"]


def test_tiny_files_are_read_at_once_and_come_in_order_up_to_a_bad_one(tmp_path):
    for number in range(20):
        write(tmp_path / f"{number:02}.txt", f"{number}\n")
    source = dc.read_text(tmp_path, filesystem=pyarrow.fs.PyFileSystem(handler := Meeting())).plan.root.source
    listing, found = source.inspect(), []
    (tmp_path / "18.txt").unlink()
    handler.expect(8)
    bundle = bundled(listing.splits)
    with pytest.raises(dc.SourceError, match=r"18\.txt"):
        for batch in source_of(source, bundle).read(bundle, listing.schema, 5):
            found += batch["text"].to_pylist()
    assert found == list(map(str, range(18)))
