"""Random histories of saves and changes to a mix, held against lists of the rows that were written."""

import contextlib
import itertools
import json
import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dataset_client as dc
from dataset_core.checkpoints.saved import Checkpoints, Position
from dataset_core.compute.on_demand import OnDemand
from dataset_core.compute.runner import Runner
from dataset_core.order import positions
from dataset_core.order.cursor import Sink
from dataset_core.order.outline import Outline, Share
from dataset_core.order.stream import Stream


def write(folder, name, rows, kind="parquet"):
    folder.mkdir(exist_ok=True)
    path = folder / f"{name}.{kind}"
    if kind == "parquet":
        pq.write_table(pa.table({"id": rows}), path, row_group_size=7)
    elif kind == "jsonl":
        path.write_text("".join(json.dumps({"id": i}) + " " * (i % 5) + "\n" for i in rows))
    else:
        np.save(path, np.array(rows))
    return str(path)


def read(folder, kind="parquet"):
    return {"parquet": dc.read_parquet, "jsonl": dc.read_json, "npy": lambda f: dc.read_numpy({"id": f})}[kind](folder)


BEFORE = {
    "plain": lambda p: p,
    "shuffled": lambda p: p.shuffle(1, window_rows=16),
    "filtered": lambda p: p.shuffle(2, window_rows=16).filter(lambda row: row["id"] % 5),
    "windowed": lambda p: p.map_batches(lambda batch: batch).shuffle(3, window_rows=12),
}
AFTER = {
    "nothing": lambda p: p,
    "map": lambda p: p.map(lambda row, rng: {**row, "u": rng.random()}),
    "filter": lambda p: p.filter(lambda row: row["id"] % 3),
    "shuffle": lambda p: p.shuffle(4, window_rows=25),
    "map, shuffle": lambda p: p.map(lambda row: row).shuffle(5, window_rows=25),
    "filter, shuffle": lambda p: p.filter(lambda row: row["id"] % 3).shuffle(6, window_rows=25),
}


class Corpus:
    def __init__(self, folder, number, rng, endless):
        self.folder, self._rng, self._next, self.endless = folder, rng, itertools.count(number * 10_000), endless
        self._kind, self._before = rng.choice(["parquet", "jsonl", "npy"]), rng.choice(list(BEFORE))
        self.rows = []
        self.grow()

    def grow(self):
        for _ in range(self._rng.randint(1, 3)):
            rows = list(itertools.islice(self._next, self._rng.randint(3, 40)))
            path = write(self.folder, f"{self._rng.getrandbits(32):08x}", rows, self._kind)
            os.utime(path, ns=(0, 10**18 + self._rng.getrandbits(50) | 1))  # neither names nor dates tell the new ones
            self.rows += [i for i in rows if i % 5 or self._before != "filtered"]

    @property
    def pipeline(self):
        pipeline = BEFORE[self._before](read(self.folder, self._kind))
        return pipeline.repeat() if self.endless else pipeline


def on_the_service(service, rng, pipeline, state, steps):
    """The rows of some steps, and the state and the figures after them, which all consumers must agree on."""
    consumers, shares, ends = rng.choice([1, 2, 4]), [], []
    for index in range(consumers):
        options = {"job_name": f"{rng.random()}", "consumer_index": index, "num_consumers": consumers}
        with dc.distribute(pipeline, service, batch_format="arrow", **options) as dataset:
            if state:
                dataset.load_state_dict(state)
            marks = [(None, dataset.bookmark(), dataset.stats()["inputs"])]
            marks += [(b, dataset.bookmark(), dataset.stats()["inputs"]) for b in itertools.islice(dataset, steps)]
            shares.append([batch.filter(batch["_valid"]) for batch, _, _ in marks[1:]])
            ends.append((marks[-1][1](), marks[-1][2]))
    assert all(end == ends[0] for end in ends)
    return [row for step in zip(*shares, strict=True) for batch in step for row in batch.to_pylist()], *ends[0]


def in_this_process(service, rng, pipeline, state, steps):
    """The same without servers, which is quick enough for many seeds."""
    with contextlib.closing(Runner(pipeline.plan)) as runner:
        runner.adopt(description := runner.describe())
        checkpoints, share = Checkpoints(description, ["f 0"] * 99), Share.of(pipeline.plan.batching)
        at = Position(0, Stream(Outline.from_json(description.outline), description.scans, share), None)
        at = checkpoints.load(state, lambda each: Stream(each, description.scans, share), None) if state else at
        computer = runner.computer(at.stream.outline.to_json(), share)
        stream, ledger, sink = computer.stream, OnDemand(computer), Sink(listed=True)
        cursor = stream.cursor(0, at.state and at.state["cursor"], ledger)
        count = cursor.advance(share.step * (steps or 1000), sink)
        assert not cursor.context.failure
        pieces = [(list(sink.blocks)[part[0] >> 32], part[0] % 2**32, len(part)) for part in sink.parts]
        rows = [row for block, first, size in pieces for row in block.batch.slice(first, size).to_pylist()]
        reached = positions.position(stream, 0, (at.state["row"] if at.state else 0) + count, cursor.state(), ledger)
        return rows, checkpoints.save(replace(at, state=reached)), positions.inputs_of(stream, 0, lambda: reached)


def check_a_random_history(service, tmp_path, reader, seed):
    rng, after = random.Random(seed), list(AFTER)[seed % len(AFTER)]
    endless = after in ("nothing", "map") and seed // len(AFTER) % 2
    corpora = {name: Corpus(tmp_path / name, i, rng, endless) for i, name in enumerate("abcd")}
    got, passes = {name: [] for name in corpora}, Counter()
    state, names = None, ["a", "b"]
    for last in [False] * 4 + [True]:
        steps = None if last and not endless else rng.randint(1, 4 + 20 * last)
        weights = {name: rng.randint(1, 4) for name in names}
        mixed = dc.mix({name: corpora[name].pipeline for name in names}, weights, name_column="from")
        mixed = mixed.take(330) if endless else mixed  # more than is read, and far less than would be computed ahead
        rows, state, figures = reader(service, rng, AFTER[after](mixed).batch(None, "pad", global_size=8), state, steps)
        state = json.loads(json.dumps(state, sort_keys=True))
        for row in rows:
            got[row["from"]].append(row["id"])
        for name in names if after in ("nothing", "map") else ():
            assert figures[name]["rows"] == len(got[name]) + passes[name, "rows"]
        for name, corpus in corpora.items() if endless else ():
            # A pass is over once a row of the next has come. Until then, added files belong to it.
            while len(got[name]) > len(corpus.rows):
                assert sorted(got[name][: len(corpus.rows)]) == corpus.rows
                del got[name][: len(corpus.rows)]
                passes.update({name: 1, (name, "rows"): len(corpus.rows)})
            assert len(set(got[name])) == len(got[name])
            if name in names and len(got[name]) < len(corpus.rows):
                assert figures[name]["passes"] == passes[name]
        if not last:
            for name in rng.sample(list(corpora), rng.randint(0, 2)):
                corpora[name].grow()
            kept = names if after not in ("nothing", "map") else []  # the others cannot finish without them
            names = sorted({*kept, *rng.sample(list(corpora), rng.randint(1, 3))}, key=lambda _: rng.random())
    for name in () if endless else names:
        assert sorted(got[name]) == [i for i in corpora[name].rows if i % 3 or "filter" not in after]
