"""What earlier releases stored, and today's order. A failure here means that users' files no longer mean the same.

tests/golden/record.py and tests/golden/order.py write the golden files.
"""

import contextlib
import functools
import itertools
import json
import os
import shutil
import sqlite3
import tarfile
from pathlib import Path

import pytest

import dataset_client as dc
from dataset_core.plan.shipping import PYTHON_VERSION
from dataset_core.protos import service_pb2 as pb
from tests.golden import order
from tests.golden.inputs import GOLDEN, write_inputs
from tests.golden.pipelines import batched, coin, digest, digests, draws, pipelines
from tests.golden.record import OTHER_WEIGHTS, PLACEHOLDER, REWEIGHTED
from tests.support import DEADLINE, Cluster, ids

#: To check all that record.py wrote, and not just a quick selection, name its output here, or tests/golden itself.
EVERYTHING = "GOLDEN_FILES" in os.environ
RECORDED = Path(os.environ.get("GOLDEN_FILES", GOLDEN))
RELEASES = ("0.1.0", "0.2.0")
CHECKPOINTS = {release: json.loads((RECORDED / release / "checkpoints.json").read_text()) for release in RELEASES}

each_release = pytest.mark.parametrize("release", RELEASES)
same_python = pytest.mark.skipif(PYTHON_VERSION != "3.11", reason="the golden files hold bytecode, and digests of it")


@pytest.fixture(scope="module")
def service():
    with contextlib.closing(Cluster()) as cluster:
        cluster.worker()
        yield cluster.target


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    yield (folder := write_inputs(tmp_path_factory.mktemp("golden")))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def cases(folder):
    return pipelines(folder)


def through_json(state):
    return json.loads(json.dumps(state))


@functools.cache
def stored(release, folder):
    """The files of a release's archive, by name, for inputs in this folder."""
    with tarfile.open(RECORDED / release / "stored.tar.xz") as archive:
        return {each.name: archive.extractfile(each).read().replace(PLACEHOLDER, bytes(folder)) for each in archive}


# ---- Checkpoints


def check_checkpoints(dataset, case, *, to_the_end):
    first, second = (epoch.split() for epoch in case["epochs"])
    for step, state in case["states"][0 if EVERYTHING else -1 :]:
        dataset.load_state_dict(state)
        assert digests(itertools.islice(dataset, 1)) == first[step : step + 1]
    renewed = through_json(dataset.state_dict())
    assert renewed["version"] == 3 and "cuts" in renewed
    if to_the_end:
        dataset.load_state_dict(renewed)
        assert digests(dataset) == first[step + 1 :]
        assert digests(itertools.islice(dataset, 2)) == second[:2]


@pytest.mark.parametrize(
    ("release", "name", "to_the_end"),
    [(release, name, True) for release in RELEASES for name in CHECKPOINTS[release]]
    if EVERYTHING
    else [
        ("0.1.0", "random filter", True),
        ("0.1.0", "best fit before shuffle", True),
        ("0.1.0", "take of a mix in a concat", False),
        ("0.1.0", "npy", False),
        ("0.2.0", "mix until first", False),
        ("0.2.0", "buckets after mix", False),
        ("0.2.0", "map_batches after take", False),
        ("0.2.0", "narrowed", False),
        ("0.2.0", "tiny counted files", False),
    ],
)
def test_checkpoints_continue_at_the_same_rows(service, cases, release, name, to_the_end):
    with dc.distribute(batched(cases[name], name), service) as dataset:
        check_checkpoints(dataset, CHECKPOINTS[release][name], to_the_end=to_the_end)


@pytest.mark.parametrize("name", REWEIGHTED if EVERYTHING else ["mix"])
def test_other_weights_take_effect_where_they_did(service, folder, name):
    with dc.distribute(batched(pipelines(folder, OTHER_WEIGHTS)[name], name), service) as dataset:
        dataset.load_state_dict((case := CHECKPOINTS["0.2.0"][name])["states"][0][1])
        assert digests(dataset) == case["reweighted"].split()


@pytest.mark.parametrize("name", ["pack", "buckets"] if EVERYTHING else ["pack"])
def test_an_old_checkpoint_resumes_on_other_consumers(service, cases, name):
    case, pipeline = CHECKPOINTS["0.1.0"][name], batched(cases[name], name)
    step, state = case["states"][-1]
    with contextlib.ExitStack() as stack:
        shares = []
        for index in range(2):
            dataset = dc.distribute(pipeline, service, job_name=name, consumer_index=index, num_consumers=2)
            stack.enter_context(dataset).load_state_dict(state)
            shares.append(list(dataset))
    assert list(map(digest, *shares)) == case["epochs"][0].split()[step:]


@pytest.mark.parametrize("name", ["skip_errors", "skip_errors in a mix"] if EVERYTHING else ["skip_errors"])
def test_the_count_of_bad_rows_carries_over(service, cases, name):
    with dc.distribute(batched(cases[name], name), service) as dataset:
        dataset.load_state_dict(CHECKPOINTS["0.2.0"][name]["states"][-1][1])
        list(dataset)
        assert dataset.stats()["skipped_rows"] == cases[name].plan.skip_budget


def test_an_old_checkpoint_refuses_what_it_did(service, folder):
    source, (_, state) = dc.read_parquet(folder / "groups"), CHECKPOINTS["0.2.0"]["random filter"]["states"][0]
    for pipeline, message in [
        (source.filter(lambda row: row["id"] % 2).shuffle(3, window_rows=400), "a filter.*has changed"),
        (source.filter(coin).shuffle(4, window_rows=400), "saved for"),
        (source.filter(coin).repeat(2).shuffle(3, window_rows=400), "saved for"),
        (dc.read_parquet(folder / "data").filter(coin).shuffle(3, window_rows=400), "input has changed"),
    ]:
        dataset = dc.distribute(pipeline.map(draws).batch(4), service)
        with dataset, pytest.raises(dc.CheckpointError, match=message):
            dataset.load_state_dict(state)
            next(iter(dataset))


def first_pipelines():
    files = dc.read_parquet(GOLDEN / "data")
    return {
        "range": dc.range(5000).shuffle(1).take(40),
        "large range": dc.range(300_000).shuffle(1).take(40),
        "small range": dc.range(20).shuffle(1).repeat(2),
        "parquet": files.shuffle(2),
        "windows": files.filter(lambda row: row["id"] % 4).shuffle(2, window_rows=32).repeat(2).skip(3),
        "split": files.split(0.5, key="id")[0],
    } | ({"large rows": dc.read_parquet(GOLDEN / "large").shuffle(2).take(40)} if EVERYTHING else {})


@pytest.mark.parametrize("name", first_pipelines())
def test_a_run_of_format_1_is_repeated_from_its_start(service, name):
    expected = json.loads((GOLDEN / "order-1.json").read_text())[name]
    with dc.distribute(first_pipelines()[name].batch(4), service) as dataset:
        dataset.load_state_dict({**expected["state after 3 batches"], "position": None})
        assert ids(dataset) == expected["ids"]
        dataset.load_state_dict(expected["state after 3 batches"])
        assert ids(dataset) == expected["ids"][12:]


def test_a_checkpoint_of_format_2_in_the_middle_of_runs(service):
    expected = json.loads((GOLDEN / "runs-2.json").read_text())
    with dc.distribute(dc.read_parquet(GOLDEN / "large").shuffle(2).batch(4), service) as dataset:
        dataset.load_state_dict(expected["state"])
        assert ids(itertools.islice(dataset, 30))[::10] == expected["every tenth id"][:12]


def test_checkpoints_among_tiny_files_resume_with_another_batch_size(service, folder):
    with dc.distribute(dc.read_json(folder / "tiny-json").shuffle(1).batch(100), service) as dataset:
        for saved in json.loads((GOLDEN / "tiny-files.json").read_text()):
            dataset.load_state_dict(saved["state"])
            rest = ids(dataset)
            assert rest[:5] == saved["next ids"] and len(set(rest)) == 200


# ---- Registered datasets


def restart_with(cluster, work_dir, release, folder, names=None):
    """Gives the cluster that release's dispatcher state. Returns the ids in it."""
    records = [pb.Dataset.FromString(v) for k, v in stored(release, folder).items() if k.startswith("datasets/")]
    records = [each for each in records if names is None or each.id in names]
    with contextlib.closing(sqlite3.connect(work_dir / "dispatcher.sqlite")) as database, database:
        database.executescript((GOLDEN / "dispatcher-1.sql").read_text() + "DELETE FROM records;")
        rows = [(each.uid, stored(release, folder)[f"datasets/{each.uid}"]) for each in records]
        database.executemany("INSERT INTO records VALUES ('dataset', ?, ?)", rows)
    cluster.restart(work_dir=work_dir)
    return sorted(each.id for each in records)


def registered(cluster, name):
    return dc.from_dataset_id("distributed_epoch", cluster.target, name, timeout=DEADLINE)


@same_python
@pytest.mark.parametrize(
    ("release", "some"), [("0.1.0", ["pack", "from_indexable"]), ("0.2.0", ["map_batches after mix"])]
)
def test_registered_datasets_keep_their_order_and_their_ids(cluster, tmp_path, folder, cases, release, some):
    names = restart_with(cluster, tmp_path, release, folder, None if EVERYTHING else some)
    cluster.worker()
    for name in names:
        case = CHECKPOINTS[release][name]
        first, (step, state) = case["epochs"][0].split(), case["states"][-1]
        if name != "from_indexable":  # in a checkout, its digest takes in code of ours
            dc.register_dataset(cluster.target, batched(cases[name], name), name)
        with registered(cluster, name) as dataset:
            assert digests(itertools.islice(dataset, 2)) == first[:2], name
            dataset.load_state_dict(through_json(dataset.state_dict()))
            assert digests(itertools.islice(dataset, 1)) == first[2:3], name
            if EVERYTHING or name == "pack":
                dataset.load_state_dict(state)
                assert digests(itertools.islice(dataset, 2)) == first[step : step + 2], name


@same_python
def test_a_migrated_id_refuses_other_pipelines_and_outlasts_a_restart(cluster, tmp_path, folder, cases):
    restart_with(cluster, tmp_path, "0.2.0", folder, [name := "random filter"])
    source, first = dc.read_parquet(folder / "groups"), CHECKPOINTS["0.2.0"][name]["epochs"][0].split()
    for some in (slice(0, 3), slice(3, 4)):
        worker = cluster.worker()
        for pipeline, what in [
            (source.filter(coin).shuffle(4, window_rows=400), "pipeline"),
            (source.filter(coin).repeat(2).shuffle(3, window_rows=400), "pipeline"),
            (source.filter(lambda row: True).shuffle(3, window_rows=400), "function code"),
            (dc.read_parquet(folder / "data").filter(coin).shuffle(3, window_rows=400), "input"),
        ][some]:
            with pytest.raises(dc.ConflictError, match=f"its {what} is"):
                dc.register_dataset(cluster.target, batched(pipeline.map(draws), name), name)
        with registered(cluster, name) as dataset, cluster.read(batched(cases[name], name)) as unregistered:
            assert digests(itertools.islice(dataset, 3)) == first[:3]
            with pytest.raises(dc.CheckpointError, match="Register it again"):
                dataset.load_state_dict(unregistered.state_dict())
            unregistered.load_state_dict(dataset.state_dict())
            assert digests(itertools.islice(unregistered, 1)) == first[3:4]
        worker.kill()
        cluster.restart()


@same_python
def test_a_migrated_dataset_waits_for_its_files_and_leaves_out_new_ones(cluster, tmp_path, folder):
    shutil.copytree(folder / "csv", (own := Path(f"{tmp_path.resolve()}/".ljust(len(PLACEHOLDER), "_"))) / "later")
    restart_with(cluster, tmp_path, "0.2.0", own, ["csv"])
    cluster.worker()
    with pytest.raises(dc.SourceError, match="csv"):
        registered(cluster, "csv")
    (own / "later" / "3.csv").write_text("id,x\n9999,0.5\n")
    (own / "later").rename(own / "csv")
    with registered(cluster, "csv") as dataset:
        assert digests(dataset) == CHECKPOINTS["0.2.0"]["csv"]["epochs"][0].split()


def test_dispatcher_state_with_a_shared_job(cluster, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "dispatcher.sqlite")) as database:
        database.executescript((GOLDEN / "dispatcher-1.sql").read_text())
    cluster.restart(work_dir=tmp_path)
    cluster.worker()
    assert [(job.name, job.clients) for job in cluster.dispatcher.status().jobs] == [("numbers/shared", 1)]
    if PYTHON_VERSION == "3.11":
        with registered(cluster, "numbers") as dataset:
            assert sorted(found := ids(dataset)) == list(range(100)) and found[:8] == [80, 83, 22, 33, 32, 4, 85, 90]


# ---- Snapshots


def snapshot(release, folder, name, out):
    out.mkdir(parents=True)
    for path, content in stored(release, folder).items():
        if path.startswith(f"snapshots/{name}/"):
            (out / Path(path).name).write_bytes(content)
    return out


def contents(out):
    return {file.name: file.read_bytes() for file in out.iterdir()}


@each_release
def test_a_finished_snapshot_is_read_and_recognised(service, tmp_path, folder, cases, release):
    for name, case in CHECKPOINTS[release].items():
        if "snapshot" in case and (EVERYTHING or release == "0.2.0" or name == "pack"):
            before = contents(out := snapshot(release, folder, name, tmp_path / name))
            assert digests(dc.load(out).batch(100)) == case["snapshot"].split(), name
            if PYTHON_VERSION == "3.11":
                assert dc.save(cases[name], out, service, progress=False) == len(list(dc.load(out))), name
                assert contents(out) == before, name


@same_python
@pytest.mark.parametrize("finished", [False, True])
def test_an_old_snapshot_that_lacks_a_file_is_written_afresh(service, tmp_path, folder, cases, finished):
    out, pipeline = snapshot("0.2.0", folder, "pack", tmp_path / "out"), cases["pack"]
    with pytest.raises(dc.ConflictError, match="its revision was"):
        dc.save(pipeline, out, service, revision="2")
    old = sorted(out.glob("part-*"))
    old[-1].unlink()
    if not finished:
        manifest = out / "_snapshot.json"
        manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "parts": None}))
    dc.save(pipeline, out, service, progress=False)
    assert digests(dc.load(out).batch(100)) == digests(pipeline.batch(100))
    assert not any(file.exists() for file in old)


# ---- Format 3


@pytest.fixture(scope="module")
def ordered(folder, service):
    return order.all_pipelines(folder, service)


def only_keys_of(pinned, found):
    if isinstance(pinned, dict):
        return {key: only_keys_of(each, found[key]) for key, each in pinned.items()}
    return [only_keys_of(*pair) for pair in zip(pinned, found, strict=True)] if isinstance(pinned, list) else found


@pytest.mark.parametrize("name", order.pinned())
def test_the_order_of_format_3(service, ordered, name):
    found, pinned = order.observe(name, ordered[name], service), order.pinned()[name]
    assert only_keys_of(pinned, found) == pinned
    if pinned.get("state", {}).get("position"):  # the first states of this format had fewer keys
        with dc.distribute(ordered[name], service) as dataset:
            dataset.load_state_dict(pinned["state"])
            assert digests(itertools.islice(dataset, 3)) == digests(itertools.islice(ordered[name], 2, 5))
