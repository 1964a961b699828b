"""Has an earlier release write checkpoints, registered datasets and snapshots.

git worktree add /tmp/0.2.0 a97b604   # 0.1.0 is 1fd8227
PYTHONPATH=/tmp/0.2.0:tests python -P -m golden.record tests/golden/0.2.0
"""

import argparse
import contextlib
import itertools
import json
import sqlite3
import tarfile
import tempfile
from pathlib import Path

import dataset_client as dc
from dispatcher import DispatchServer
from worker import WorkerServer

from .inputs import FOLDER_LENGTH, write_inputs
from .pipelines import batched, digests, pipelines

PLACEHOLDER = b"/".ljust(FOLDER_LENGTH, b"@")
OTHER_WEIGHTS = (1, 2)
REWEIGHTED = ("mix", "map after mix", "buckets after mix")
REGISTERED = ("random filter", "pack", "map after mix", "nested mix", "narrowed by a filter", "buckets after mix")
REGISTERED += ("large rows, mapped", "csv", "from_indexable", "from_generator", "map_batches after mix")
SAVED = ("narrowed by a filter", "pack", "split")


def checkpoints(pipeline, service, states, reweighted=None):
    """The steps of two epochs, and states from all over the first, each with the number of steps before it."""
    with dc.distribute(pipeline, service) as dataset:
        first, saved = zip(*((digests([batch])[0], dataset.state_dict()) for batch in dataset), strict=True)
        steps = sorted({max(1, len(first) * (i + 1) // (states + 1)) for i in range(states)})
        found = {"epochs": [" ".join(first), " ".join(digests(dataset))], "states": [[n, saved[n - 1]] for n in steps]}
    if reweighted:
        with dc.distribute(reweighted, service) as dataset:
            dataset.load_state_dict(found["states"][0][1])
            found["reweighted"] = " ".join(digests(dataset))
    return found


def coordinated_state(pipeline, service):
    with dc.distribute(pipeline, service, job_name="three", consumer_index=1, num_consumers=3) as dataset:
        for _ in itertools.islice(dataset, 7):
            state = dataset.state_dict()
    return [7, state]


def store(archive, file, folder):
    """Adds a file, with nothing in it of the machine that made it."""
    file.write_bytes(file.read_bytes().replace(bytes(folder), PLACEHOLDER))
    member = tarfile.TarInfo(str(file.relative_to(folder.parent)))
    member.size = file.stat().st_size
    with file.open("rb") as content:
        archive.addfile(member, content)


def record(output, scratch, everything):
    folder = write_inputs(scratch)
    cases, others = pipelines(folder), pipelines(folder, OTHER_WEIGHTS)
    with DispatchServer(work_dir=scratch / "live") as dispatcher, WorkerServer(dispatcher.target, processes=0):
        service, found = dispatcher.target, {}
        for name, pipeline in cases.items():
            other = batched(others[name], name) if name in REWEIGHTED else None
            found[name] = checkpoints(batched(pipeline, name), service, 12 if everything else 2, other)
        found["pack"]["states"].append(coordinated_state(batched(cases["pack"], "pack"), service))
        for name in cases if everything else REGISTERED:
            dc.register_dataset(service, batched(cases[name], name), name)
        for name in cases if everything else SAVED:
            with contextlib.suppress(ValueError):  # what that release could not save
                dc.save(cases[name], scratch / "snapshots" / name, service, progress=False)
                found[name]["snapshot"] = " ".join(digests(dc.load(scratch / "snapshots" / name).batch(100)))
    with contextlib.closing(sqlite3.connect(scratch / "live" / "dispatcher.sqlite")) as database:
        records = database.execute("SELECT kind, key, value FROM records").fetchall()
    (scratch / "datasets").mkdir()
    for _, key, value in records:
        (scratch / "datasets" / key).write_bytes(value)
    output.mkdir(parents=True, exist_ok=True)
    lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in found.items())
    (output / "checkpoints.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tarfile.open(output / "stored.tar.xz", "w:xz") as archive:
        for file in sorted([*scratch.glob("datasets/*"), *scratch.glob("snapshots/*/*")]):
            store(archive, file, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--everything", action="store_true", help="more states, and every dataset and snapshot")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        record(arguments.output, Path(scratch).resolve(), arguments.everything)
