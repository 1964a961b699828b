"""Helpers that tests share."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dataset_client as dc
from dispatcher import DispatchServer
from worker import WorkerServer

ROOT = Path(__file__).parent.parent
DEADLINE = 60


class Cluster:
    """An in-process dispatcher, and the workers and datasets that a test adds to it."""

    def __init__(self, **options):
        self._stack, self._options = contextlib.ExitStack(), options
        self.dispatcher = DispatchServer(**options)
        self.target = self.dispatcher.target

    def worker(self, processes=0, **options):
        return self._stack.enter_context(WorkerServer(self.target, processes=processes, **options))

    def workers(self, count, **options):
        return [self.worker(**options) for _ in range(count)]

    def read(self, pipeline, **options):
        return self._stack.enter_context(dc.distribute(pipeline, self.target, **{"timeout": DEADLINE, **options}))

    def restart(self, **options):
        """Kills the dispatcher, and starts another on its port with these options changed."""
        self.dispatcher.kill()
        self._options.update(options, port=self.dispatcher.port)
        self.dispatcher = DispatchServer(**self._options)

    def until(self, condition):
        """Waits for an event after which `condition(status)` holds, and returns that status."""
        return self.dispatcher.wait_for(condition, DEADLINE)

    def close(self):
        self._stack.close()
        self.dispatcher.stop()


class Gate:
    """Holds calls of a function that runs in this process until the test opens it."""

    def __init__(self):
        self.reached, self._open = threading.Event(), threading.Event()

    def hold(self):
        self.reached.set()
        assert self._open.wait(DEADLINE)

    def open(self):
        self._open.set()

    def __reduce__(self):  # a worker without processes runs the original
        return Gate, ()


def ids(batches, column="id"):
    """The column's values, in order, without padding."""
    found = []
    for batch in batches:
        values = np.atleast_1d(batch[column])
        found += values[batch["_valid"]].tolist() if "_valid" in batch else values.tolist()
    return found


def plain(value):
    """Batches as nested lists with their dtypes, so that `==` compares them."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, np.ndarray):
        content = [plain(each) for each in value.ravel()] if value.dtype == object else value.tobytes()
        return str(value.dtype), value.shape, content
    return [plain(each) for each in value] if isinstance(value, list) else value


def write_ids(folder, sizes, row_group_size=None):
    """Parquet files of these sizes, whose `id` column counts through all of them."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, size in enumerate(sizes):
        start = sum(sizes[:number])
        table = pa.table({"id": np.arange(start, start + size), "file": np.full(size, number, np.int32)})
        pq.write_table(table, folder / f"{number:03}.parquet", row_group_size=row_group_size)
    return folder


def side_by_side(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def command(name):
    """The installed command, whether or not its environment is activated."""
    return str(Path(sys.executable).parent / name)


def run_script(folder, text, **options):
    (folder / "script.py").write_text(text)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, timeout=DEADLINE, **options
    )
    assert done.returncode == 0, done.stderr
    return done
