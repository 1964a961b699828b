"""Changing a run on resuming, and looking into it."""

import itertools
import json
import logging
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from tests.client import histories
from tests.client.histories import read, write
from tests.support import ids, plain


def run(service, pipeline, state=None, steps=None, changed=None):
    """Some batches, the state after them, and the figures of the inputs."""
    with dc.distribute(pipeline, service) as dataset:
        if state:
            dataset.load_state_dict(state, changed)
        batches = list(itertools.islice(dataset, steps))
        return batches, json.loads(json.dumps(dataset.state_dict(), sort_keys=True)), dataset.stats()["inputs"]


def tokens(row):
    return {**row, "tokens": np.full(1 + row["id"] % 7, row["id"] + 1)}


# ---- Names


def test_a_schedule_changes_the_weights_at_its_rows_and_the_inputs_are_counted(service):
    inputs = {"web": dc.range(10).repeat(), "books": dc.range(100, 125).shuffle().repeat()}
    schedule = {40: {"web": 0, "books": 1}, 60: {"books": 1, "web": 1}}
    pipeline = dc.mix(inputs, {"web": 3, "books": 1}, schedule=schedule, name_column="from").batch(10)
    head, state, figures = run(service, pipeline, steps=5)
    assert figures == {"web": {"rows": 30, "passes": 3}, "books": {"rows": 20, "passes": 0}}
    tail, _, figures = run(service, pipeline, state, steps=5)
    assert figures == {"web": {"rows": 50, "passes": 5}, "books": {"rows": 50, "passes": 2}}
    names = [name for batch in head + tail for name in batch["from"]]
    assert names == ["web" if i < 100 else "books" for i in ids(head + tail)]
    assert [names[a:b].count("web") for a, b in [(0, 40), (40, 60), (60, 100)]] == [30, 0, 20]


def test_the_counts_go_on_through_a_repeat_of_the_mix_and_reach_the_dispatcher(cluster):
    cluster.worker()
    dataset = cluster.read(dc.mix({"a": dc.range(50), "b": dc.range(70).filter(lambda r: r["id"] % 2)}).repeat(3))
    assert len(list(dataset)) == 255
    assert dataset.stats()["inputs"] == {"a": {"rows": 150, "passes": 3}, "b": {"rows": 105, "passes": 3}}
    with iter(dataset) as rows:
        assert len(list(itertools.islice(rows, 255))) == 255
        cluster.until(lambda status: any("b" in reader.inputs for job in status.jobs for reader in job.readers))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": {"a": 1, "b": 1, "typo": 1}}, r"weights name the input 'typo', but the inputs are \['a', 'b'\]"),
        ({"schedule": {5: {"a": 1, "typo": 1}}}, r"schedule\[5\] name the input 'typo'"),
        ({"weights": {"a": 1}}, "leave out the input 'b'"),
        ({"schedule": {-1: [1, 1]}}, "at least 0, got -1"),
        ({"weights": [1, 2], "schedule": {0: [1, 1]}}, "both begin at row 0"),
    ],
)
def test_weights_that_do_not_fit_the_names_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        dc.mix({"a": dc.range(3), "b": dc.range(3)}, **arguments)


# ---- Changes that lose nothing


def test_no_row_of_a_pass_is_lost_or_repeated_whatever_changes(tmp_path):
    """tests/interop/system has many more seeds, and several consumers."""
    histories.check_a_random_history(None, tmp_path, histories.in_this_process, seed=22)


@pytest.mark.parametrize("pack_first", [True, False])
def test_no_token_is_lost_when_files_and_an_input_are_added_around_a_pack(service, tmp_path, pack_first):
    def pipeline(*names):
        inputs = {name: read(tmp_path / name, "jsonl").shuffle().map(tokens) for name in names}
        if pack_first:
            return dc.mix({name: each.pack(8, "tokens") for name, each in inputs.items()}).batch(2)
        return dc.mix(inputs).pack(8, "tokens").batch(2)

    for number, name in enumerate("abc"):
        write(tmp_path / name, "m", range(100 * number, 100 * number + 50), "jsonl")
    head, state, _ = run(service, pipeline("a", "b"), steps=5)
    write(tmp_path / "a", "first", range(50, 100), "jsonl")
    tail, _, _ = run(service, pipeline("c", "a", "b"), state)
    found = Counter(token - 1 for batch in head + tail for token in batch["tokens"].flat if token)
    assert found == {i: 1 + i % 7 for i in [*range(150), *range(200, 250)]}


@pytest.mark.parametrize(
    "build",
    [
        lambda source, n: source.take(n),
        lambda source, n: source.take(n).shuffle(),
        lambda source, n: source.shuffle().take(n).filter(lambda row: True).shuffle(window_rows=64),
        lambda source, n: dc.range(200).take(n).shuffle(),
    ],
)
def test_a_take_is_extended(service, tmp_path, build):
    source = dc.read_parquet(write(tmp_path, "x", range(200)))
    head, state, _ = run(service, build(source, 50).batch(4), steps=9)
    tail, _, _ = run(service, build(source, 120).batch(4), state)
    assert sorted(ids(head + tail)) == sorted(ids(build(source, 120)))
    with pytest.raises(dc.CheckpointError, match=r"saved for take\(50\), and this pipeline has take\(40\)"):
        run(service, build(source, 40).batch(4), state)


def test_a_run_with_added_files_resumes_exactly_and_its_next_epoch_reads_them_all(service, tmp_path):
    def pipeline():
        return read(tmp_path).shuffle(window_rows=16).map(lambda row, rng: {**row, "u": rng.random()}).batch(8)

    files = [write(tmp_path, "b", range(40))]
    _, state, _ = run(service, pipeline(), steps=2)
    files.insert(0, write(tmp_path, "a", range(40, 70)))
    with dc.distribute(pipeline(), service) as dataset:
        write(tmp_path / "later", "c", range(5))
        assert dataset.files == files
        dataset.load_state_dict(state)
        batches, states = zip(*[(batch, dataset.state_dict()) for _ in range(2) for batch in dataset], strict=True)
    (tmp_path / "later/c.parquet").unlink()
    assert sorted(ids(batches[7:])) == list(range(70))
    for step in (0, 3, 8):
        assert plain([*pipeline().iterate(state=states[step])]) == plain([*batches[step + 1 : 7 if step < 7 else None]])


# ---- Changes that need a word


def test_the_error_shows_what_differs_and_each_input_goes_on_or_starts_again(service, tmp_path, caplog):
    def pipeline(length, seed):
        web = read(tmp_path, "npy").shuffle().map(tokens).pack(length, "tokens", segments=False)
        inputs = {"web": web.map(lambda row: {"id": row["tokens"]}), "same": dc.range(-50, 0)}
        inputs["books"] = dc.range(-150, -100).shuffle(seed)
        listed = {name: each.map(lambda row: {"id": np.ravel(row["id"]).tolist()}) for name, each in inputs.items()}
        return dc.mix(listed)

    write(tmp_path, "x", range(2000), "npy")
    head, state, _ = run(service, pipeline(8, 0), steps=30)
    with pytest.raises(dc.CheckpointError, match='changed="continue"') as refusal:
        run(service, pipeline(16, 1), state)
    assert [line.partition(":")[0] for line in str(refusal.value).splitlines()[1:-1]] == [
        "- input 'web'",
        "- input 'books'",
    ]
    assert "pack(8, " in str(refusal.value) and "read_numpy" not in str(refusal.value)
    with pytest.raises(ValueError, match="names 'wbe'"):
        run(service, pipeline(16, 1), state, changed={"wbe": "continue"})
    with caplog.at_level(logging.WARNING):
        tail, _, _ = run(service, pipeline(16, 1), state, changed={"web": "continue", "books": "restart"})
    before, after = ({i for row in rows for i in row["id"].tolist()} - {0} for rows in (head, tail))
    assert set(range(-150, -100)) <= after
    assert {i for i in before & after if i > -100} == set()
    assert set(range(-50, 0)) <= before | after
    passed = int(caplog.text.partition("passes over up to ")[2].split()[0])
    assert 0 < len(set(range(1, 2001)) - before - after) <= passed < 1000


def test_a_mended_filter_continues_after_the_group_that_it_had_begun(service, tmp_path):
    source = dc.read_json(write(tmp_path, "x", range(600), "jsonl")).shuffle()
    head, state, _ = run(service, source.filter(lambda row: row["id"] % 9).batch(5), steps=3)
    mended = source.filter(lambda row: row["id"] % 2).batch(5)
    with pytest.raises(dc.CheckpointError, match='changed="continue"'):
        run(service, mended, state)
    order, tail = ids(source), ids(run(service, mended, state, changed="continue")[0])
    last = order.index(ids(head)[-1])
    assert any(tail == [i for i in order[start:] if i % 2] for start in range(last + 1, last + 5))
    assert ids(run(service, mended, state, changed="restart")[0]) == ids(mended)


def test_an_input_beneath_a_begun_window_is_left_out_only_by_passing_over_the_rest_of_that(service, caplog):
    def pipeline(*names):
        inputs = {"a": dc.range(100), "b": dc.range(100, 200)}
        return dc.mix({name: inputs[name] for name in names}).shuffle(window_rows=20).batch(5)

    _, state, _ = run(service, pipeline("a", "b"), steps=5)
    with pytest.raises(dc.CheckpointError, match=r"'b' is left out \(weight 0.* at most 15 rows"):
        run(service, pipeline("a"), state)
    middle, state, _ = run(service, pipeline("a"), state, steps=4, changed="continue")
    assert "passes over up to 15 rows" in caplog.text
    assert sorted(ids(middle)) == list(range(20, 40))
    assert sorted(ids(run(service, pipeline("a", "b"), state)[0])) == [*range(40, 100), *range(120, 200)]


def test_a_removed_or_rewritten_file_is_refused_even_among_added_ones(service, tmp_path, caplog):
    paths = [write(tmp_path, name, range(100 * i, 100 * i + 70)) for i, name in enumerate("abc")]
    _, state, _ = run(service, read(tmp_path).batch(10), steps=3)
    write(tmp_path, "d", range(70)), write(tmp_path, "b", range(1, 71))
    with pytest.raises(dc.CheckpointError, match="Files were added, but the earlier ones cannot all be found"):
        run(service, read(tmp_path).batch(10), state)
    tail, _, _ = run(service, dc.read_parquet(paths[::2]).batch(10), state, changed="continue")
    assert ids(tail) == [*range(30, 70), *range(200, 270)]
    assert "may repeat or be missed" in caplog.text


# ---- A loss spike


def test_a_checkpoint_and_a_step_tell_the_file_and_row_of_each_document(service, tmp_path):
    kinds, where = {"web": "jsonl", "books": "parquet", "code": "npy"}, {}
    for number, (name, part) in enumerate(itertools.product(kinds, "xy")):
        path = write(tmp_path / name, part, rows := range(300 * number, 300 * number + 300), kinds[name])
        where |= {i: (path, row) for row, i in enumerate(rows)}

    def pipeline(traced):
        sources = {name: read(tmp_path / name, kind) for name, kind in kinds.items()}
        inputs = {
            name: (each.with_origin() if traced else each).shuffle().map(tokens) for name, each in sources.items()
        }
        return dc.mix(inputs).pack(16, "tokens", keep=["_file", "_row"] if traced else ()).batch(4)

    _, state, _ = run(service, pipeline(False), steps=20)
    spike = run(service, pipeline(False), state, steps=37)[0][-1]
    found = next(itertools.islice(pipeline(True).iterate(state=state), 36, None))
    assert np.array_equal(found["tokens"], spike["tokens"])
    for row, files, numbers in zip(spike["tokens"], found["_file"], found["_row"], strict=True):
        assert [where[token - 1] for token in dict.fromkeys(row) if token] == list(zip(files, numbers, strict=True))


def test_origins_pass_through_a_select_and_a_reader_s_filter_and_fit_the_same_checkpoint(service, tmp_path):
    pq.write_table(pa.table({"id": range(100, 200), "odd": [0, 1] * 50}), path := str(tmp_path / "x.parquet"))
    source = dc.read_parquet(path, columns=["id"], filter=pc.field("odd") == 1).select("id").shuffle()
    head, state, _ = run(service, source.batch(10), steps=2)
    tail = pa.Table.from_batches(source.with_origin().batch(10).iterate(state=state, batch_format="arrow"))
    assert tail.to_pylist() == [{"id": i, "_file": path, "_row": i - 100} for i in ids(source)[len(ids(head)) :]]


def test_origins_count_the_lines_of_a_file_that_is_cut_and_of_tiny_files_that_are_bundled(tmp_path, monkeypatch):
    monkeypatch.setattr("dataset_core.sources.streams.RANGE_BYTES", 1000)
    large = write(tmp_path / "large", "x", range(500), "jsonl")
    rows = list(dc.read_json(large).shuffle().with_origin().select("_row", "id"))
    assert sorted((row["id"], row["_row"]) for row in rows) == [(i, i) for i in range(500)]
    paths = [write(tmp_path / "tiny", f"{i:03}", range(10 * i, 10 * i + 1 + i % 3), "jsonl") for i in range(520)]
    rows = list(dc.read_json(tmp_path / "tiny").with_origin())
    assert [(row["_file"], row["_row"]) for row in rows] == [(paths[row["id"] // 10], row["id"] % 10) for row in rows]
    with pytest.raises(ValueError, match=r"cannot follow `map\(tokens\)`"):
        dc.read_json(large).map(tokens).with_origin()


@pytest.mark.parametrize("filtered", [False, True])
def test_skipped_batches_are_not_computed(cluster, filtered):
    cluster.worker()
    calls = []
    source = dc.range(20_000).shuffle()
    source = dc.mix({"a": source.filter(lambda row: row["id"] % 3)}) if filtered else source
    expected = ids(source)
    dataset = cluster.read(source.map(lambda row: calls.append(row["id"]) or row).batch(10))
    assert dataset.element_spec
    calls.clear()
    dataset.skip(1000)
    dataset.load_state_dict(json.loads(json.dumps(dataset.state_dict())))
    batches = iter(dataset)
    assert ids([next(batches)]) == expected[10_000:10_010]
    dataset.skip(3)
    assert ids(batches) == expected[10_040:]
    assert not set(calls) & set(expected[: 10_000 - 32])
    dataset.skip(10**6)
    assert list(dataset) == []
    assert dataset.state_dict()["epoch"] == 2
