"""What levels promise: stages mean what they say, and the order hangs on nothing that is measured."""

import functools
import itertools
import math
import random

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from dataset_core.compute.parts import OpenReaders, PartReader
from dataset_core.compute.runner import Runner
from dataset_core.order.cutting import Cost
from dataset_core.order.outline import Outline, Share
from dataset_core.protos import service_pb2 as pb
from tests.contract import check_contract
from tests.reliability.model import UncountedNumbers
from tests.support import ids, plain, write_ids


def outline_of(pipeline):
    return Outline.from_json(Runner(pipeline.plan).describe().outline)


# ---- As written


def test_a_function_after_shuffle_sees_shuffled_rows(tmp_path):
    rows = dc.read_parquet(write_ids(tmp_path, [1000] * 20)).shuffle()
    seen = rows.map_batches(lambda b: {"id": b["id"], "places": b["id"] * 0 + len(set(b["file"]))}, batch_size=256)
    assert ids(seen.batch(999)) == ids(rows.batch(999))
    assert min(ids(seen.take(19_968).batch(999), "places")) == 20


def test_a_function_before_shuffle_sees_consecutive_rows_of_one_file(tmp_path):
    rows = dc.read_parquet(write_ids(tmp_path, [700, 301, 1000], 250))
    gaps = rows.map_batches(lambda b: {"id": b["id"], "gap": np.diff(b["id"], prepend=b["id"][0] - 1)}).shuffle()
    assert set(ids(gaps.batch(500), "gap")) == {1} and sorted(ids(gaps.batch(500))) == list(range(2001))


def shaped(batch, rng):
    return {
        "pairs": np.add.outer(batch["id"], batch["id"][: batch["id"][0] % 3]),
        "sum": int(batch["id"].sum()),
        "draw": rng.random(2),
        "more": {"text": list(map(str, batch["id"]))},
    }


def test_a_function_after_batch_gets_that_batch_and_may_return_any_shapes(service):
    pipeline = dc.range(100).shuffle().batch(8).map(shaped)
    with dc.distribute(pipeline, service) as dataset:
        batches = list(dataset)
        assert len(dataset) == len(batches) == 13
        assert dataset.element_spec["pairs"] == dc.ArraySpec((None, None), np.dtype(np.int64))
    assert plain(batches) == plain(list(pipeline))
    for made, given in zip(batches, dc.range(100).shuffle().batch(8), strict=True):
        wanted = shaped(given, np.random.default_rng())
        assert np.array_equal(made["pairs"], wanted["pairs"]) and made["sum"] == wanted["sum"]
        assert made["more"]["text"].tolist() == wanted["more"]["text"]
    assert len({batch["draw"][0] for batch in batches}) == 13


def test_stages_after_batch():
    def lists(pipeline):
        return [batch["id"].tolist() for batch in pipeline]

    batches, plainly = dc.range(5).batch(2), [[0, 1], [2, 3], [4]]
    doubled = batches.map(lambda b: {"id": 2 * b["id"], "other": b["id"]})
    assert lists(batches.repeat(2).skip(2).take(3)) == (plainly * 2)[2:5]
    assert lists(dc.range(5).batch(2, "drop").repeat(2)) == plainly[:2] * 2
    assert lists(doubled.skip(1).map(lambda b: {"id": b["id"] + 1}).select("id")) == [[5, 7], [9]]
    assert lists(batches.map_batches(lambda b: b.slice(0, 1), batch_format="arrow")) == [[0], [2], [4]]
    assert [list(batch) for batch in dc.from_numpy({"id": [1], "x": [2]}).batch(2).take(1).select("x")] == [["x"]]
    shuffled = lists(dc.range(99).batch(2).shuffle())
    assert sorted(shuffled) == lists(dc.range(99).batch(2)) != shuffled
    assert [b.to_pydict() for b in doubled.take(1).iterate(batch_format="arrow")] == [{"id": [0, 2], "other": [0, 1]}]


@pytest.mark.parametrize(
    "build", [lambda p: p.filter(len), lambda p: p.flat_map(len), lambda p: p.pack(4), lambda p: p.batch(2)]
)
def test_what_would_change_the_number_of_steps_is_refused(build):
    with pytest.raises(ValueError, match="change the number of steps"):
        build(dc.range(10).batch(2))


def test_a_function_after_batch_that_changes_its_axes_or_raises_is_named():
    with pytest.raises(dc.SchemaError, match="number of axes"):
        list(dc.range(5).batch(2).map(lambda b: {"id": b["id"].squeeze()}))
    with pytest.raises(dc.UserFunctionError, match=r"map\(<lambda>\) raised IndexError"):
        list(dc.range(5).batch(2).map(lambda b: {"id": b["id"][1]}))


def test_take_on_a_source_that_is_not_counted_works_before_any_stage(service):
    first = dc.Pipeline.from_source(UncountedNumbers((70, 70, 70), (9, 9, 9))).take(100)
    pipeline = first.filter(lambda row: row["id"] % 2).shuffle().batch(7)
    check_contract(pipeline, service, expected=range(1, 100, 2))


def test_filler_rows_take_the_padding_of_pack(service):
    rows = dc.range(1, 4).map(lambda row: {"tokens": [7] * 4, "labels": [7] * 4}).pack(4, pad={"labels": -100})
    for pipeline in rows.batch(4, "pad"), rows.batch(4, "pad").map(lambda batch: batch):
        with dc.distribute(pipeline, service) as dataset:
            for batch in (*dataset, *pipeline):
                assert [batch[name][3].tolist() for name in ("tokens", "labels")] == [[0] * 4, [-100] * 4]


def test_an_endless_repeat_outlasts_empty_passes_but_not_an_empty_pipeline(service):
    for size in (3, 300):
        rare = dc.range(size).filter(lambda row, rng, size=size: rng.random() < 1 / size).repeat()
        with dc.distribute(rare, service) as dataset:
            assert ids(itertools.islice(dataset, 20)) == ids(rare.take(20))
    for empty in dc.range(0), dc.range(3).filter(lambda row: False), dc.range(50_000).split(1e-9, key="id")[0]:
        with dc.distribute(empty.repeat(), service) as dataset, pytest.raises(dc.DataServiceError, match="no row"):
            list(dataset)


# ---- One order


def test_the_order_and_the_draws_hang_on_nothing_that_is_measured(tmp_path, monkeypatch):
    folder, sizes = write_ids(tmp_path / "data", [5000] * 4, 700), random.Random(0)

    def run(dtype="i4", extra=0, paths=folder, **options):
        def noisy(row, rng):
            return {"id": row["id"], "draw": rng.random() + random.random(), "x": np.zeros(extra + 1, dtype)}

        rows = dc.read_parquet(paths, **options).shuffle().filter(lambda row, rng: rng.random() < 0.9).map(noisy)
        rows = rows.map_batches(lambda b: {**b, "debug": b["id"]}) if extra else rows
        batches = list(rows.take(3000).batch(500))
        return ids(batches), ids(batches, "draw")

    expected = run()
    assert run("i8") == run(extra=2000) == expected
    assert (
        run(paths="data", filesystem=pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()))
        == expected
    )
    monkeypatch.setattr(Cost, "block_rows", lambda _, stream, node: stream.group_rows(node) * sizes.choice([1, 9, 400]))
    assert run() == expected


def test_all_who_join_a_job_adopt_its_description(cluster, tmp_path):
    cluster.worker()
    pipeline = dc.read_parquet(write_ids(tmp_path, [50, 50])).map(lambda row: row).batch(10)
    first = cluster.read(pipeline, job_name="j")
    write_ids(tmp_path / "more", [7])
    second = cluster.read(pipeline, job_name="j")
    assert sorted(ids(filter(None, itertools.chain(*itertools.zip_longest(first, second))))) == list(range(100))


def test_a_job_is_described_by_a_worker_that_it_may_use(cluster):
    cluster.worker()
    dataset = cluster.read(dc.range(3), worker_tags="big")
    assert not cluster.dispatcher.status().jobs
    cluster.worker(tags=["big"])
    assert ids(dataset) == [0, 1, 2]


def test_types_are_learned_without_scanning_for_a_row_that_a_filter_keeps():
    calls = []
    late = dc.range(10**7).filter(lambda row: calls.append(1) or row["id"] == 5_000_001).map(lambda row: {"x": 0.5})
    description = Runner(late.plan).describe()
    assert pa.ipc.read_schema(pa.py_buffer(description.schema)).names == ["x"] and len(calls) < 50_000


# ---- Sizes


def test_a_block_stops_early_where_a_flat_map_explodes(cluster):
    cluster.worker(store_bytes=64 << 20)
    wide = np.zeros(1024, np.uint8)
    pipeline = dc.range(10**6).flat_map(lambda row: [{"id": row["id"], "x": wide}] * (500 if row["id"] > 99 else 1))
    dataset = cluster.read(pipeline.batch(1000))
    assert ids(itertools.islice(dataset, 30))[-1] == 100 + (30_000 - 101) // 500
    job = cluster.dispatcher.status().jobs[0]
    assert job.bytes / job.blocks < 40 << 20


def test_blocks_of_row_groups_with_far_larger_rows_have_fewer(tmp_path):
    with pq.ParquetWriter(tmp_path / "a.parquet", pa.schema({"x": pa.binary()}), use_dictionary=False) as writer:
        for size, rows in [(8, 400)] * 200 + [(100_000, 400)] + [(8, 400)]:
            writer.write_table(pa.table({"x": pa.repeat(bytes(size), rows)}))
    runner = Runner(dc.read_parquet(tmp_path).plan)
    description = runner.describe()
    runner.adopt(description)
    stream = runner.computer(description.outline, Share.of(None)).stream
    small, large, _ = stream.spans(stream.outline.root).parts[199:]
    assert small == 1 and large > 1


@pytest.mark.parametrize("first", [0, 2])
def test_a_block_of_uncounted_rows_ends_at_a_number_of_bytes(tmp_path, first):
    (tmp_path / "a.txt").write_text("".join(f"{'x' * (3 if n < 150 else 998)}\n" for n in range(180)))
    source = dc.read_text(tmp_path / "a.txt").plan.root.source
    listing = source.inspect()
    reader = PartReader(source, listing.splits[0], listing.schema, 100, 10_000)
    reads = [reader.read(part, range(0)) for part in range(first, 5)]
    reader.close()
    assert [(len(read.batch), read.last) for read in reads] == [(100, 0), (60, 0), (10, 0), (10, 1), (0, 1)][first:]


def test_the_inputs_of_a_mix_share_one_budget_for_their_windows():
    def window_bytes(count):
        wide = [dc.range(10**7).map_batches(lambda b: {"x": np.zeros((len(b["id"]), 512))}).shuffle()] * count
        return 4096 * sum(node.sizes.window_rows for node in outline_of(dc.mix(wide)).nodes)

    assert 2**27 <= window_bytes(2) <= window_bytes(40) <= 1.5 * 2**30


def test_tiny_repeated_data_does_not_cost_a_block_for_each_pass(cluster):
    cluster.worker()
    dataset = cluster.read(dc.range(3).repeat(2000).batch(1000))
    assert ids(dataset) == [0, 1, 2] * 2000 and cluster.dispatcher.status().jobs[0].blocks < 50


def test_epochs_that_are_broken_off_leave_no_pile_of_open_readers():
    class Reader:
        part, closed, ended = 0, False, False

        def close(self):
            self.closed = True

    readers, opened = OpenReaders(), []
    for lap, split in itertools.product(range(20), range(5)):
        opened.append(readers.take((0, 0, lap, split), 0, 1000) or Reader())
        readers.keep((0, 0, lap, split), opened[-1])
    assert [reader.closed for reader in opened] == [True] * 90 + [False] * 10


def test_a_slow_gather_does_not_shrink_the_blocks_above_it(tmp_path):
    stored = outline_of(dc.read_parquet(write_ids(tmp_path, [1000] * 4)).shuffle().map(lambda row: row)).root
    read = outline_of(dc.range(4000).map(lambda row: row)).root
    for node, seconds in (stored, 0.001), (read, 0.101):
        (cost := Cost(1, 8)).add(node, pb.Outcome(input_rows=1000, rows=1000, bytes=8000), [100, 0.75, 0.25])
        assert cost.seconds == pytest.approx(seconds)


@pytest.mark.parametrize("shuffles", [1, 2])
def test_bulky_rows_come_as_if_they_were_permuted_when_read(tmp_path, service, monkeypatch, shuffles):
    for file in range(6):
        numbers = range(100 * file, 100 * file + 70 + file)
        table = pa.table({"id": numbers, "tokens": [[number] * (100 + number % 200) for number in numbers]})
        pq.write_table(table, tmp_path / f"{file}.parquet", row_group_size=40)
    rows = functools.reduce(dc.Pipeline.shuffle, range(shuffles), dc.read_parquet(tmp_path).with_origin())
    late = [row for batch in check_contract(rows.batch(50), service) for row in zip(*batch.values(), strict=True)]
    assert all(tokens.tolist() == [n] * (100 + n % 200) and row == n % 100 for n, tokens, _, row in late)
    monkeypatch.setattr("dataset_core.compute.blocks.BULKY_BYTES", math.inf)
    assert [row[0] for row in late] == ids(rows.batch(50)) != sorted(ids(rows.batch(50)))
