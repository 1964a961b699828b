"""mix and concat."""

import numpy as np
import pyarrow as pa
import pytest

import dataset_client as dc
from dataset_core.compute.runner import Runner
from dataset_core.order.blocks import Known
from dataset_core.order.cursor import Context, Sink
from dataset_core.order.outline import Outline, Share
from dataset_core.order.stream import Stream
from tests.core.stages.helpers import check_everywhere, interrupted, resumed, same
from tests.support import ids, write_ids

B = 1_000_000  # where the second input's ids start


@pytest.fixture
def parts(tmp_path):
    files = dc.read_parquet(write_ids(tmp_path, [30, 0, 25], row_group_size=10), "id")
    return files.shuffle(1, window_rows=20), dc.range(B, B + 40).map_batches(lambda b: {"id": b["id"][b["id"] % 4 > 0]})


def test_concat_keeps_the_contract(parts, service):
    batches = check_everywhere(dc.concat(parts[0], dc.range(0), parts[1]), 8, service)
    assert ids(batches) == ids(parts[0]) + ids(parts[1])


@pytest.mark.parametrize("until", ["all", "first"])
def test_mix_keeps_the_contract_and_each_inputs_own_order(parts, service, until):
    found = ids(check_everywhere(dc.mix(parts, [1, 1], until=until), 8, service))
    assert [i for i in found if i >= B] == ids(parts[1])
    assert [i for i in found if i < B] == ids(parts[0])[: None if until == "all" else 31]


def test_nested_combinations_keep_the_contract(parts, service):
    inner = dc.mix([parts[0].repeat(), parts[1]], [1, 3]).skip(3).take(50)
    check_everywhere(dc.concat([inner, dc.range(5)]).repeat(2).select("id"), 24, service, key=None)


def test_a_70_30_mix_is_within_one_percent_over_every_10000_rows():
    inputs = [dc.range(7919).shuffle().repeat(), dc.range(B, B + 501).shuffle().repeat()]
    second = np.array(ids(dc.mix(inputs, [0.7, 0.3]).take(200_000).batch(1000))) >= B
    running = np.append(0, second.cumsum())
    assert np.abs(running[10_000:] - running[:-10_000] - 3000).max() <= 1


def test_the_order_is_pinned():
    mixed = dc.mix([dc.range(6), dc.range(10, 13), dc.range(20, 24)], [2, 1, 1])
    assert ids(mixed) == [0, 10, 20, 1, 2, 11, 21, 3, 4, 12, 22, 5, 23]


@pytest.mark.parametrize("until", ["all", "first"])
@pytest.mark.parametrize("weights", [[1, 1, 1], [0.7, 0.2, 0.1], [np.pi, 0, 1e-3], [1, 3, 5]])
def test_the_state_does_not_depend_on_how_a_cursor_got_there(until, weights):
    sizes = [9000, 2500, 4000]
    runner = Runner(dc.mix([dc.range(size) for size in sizes], weights, until=until).plan)
    description = runner.describe()
    stream = Stream(Outline.from_json(description.outline), description.scans, Share.of(None))
    rng, mix = np.random.default_rng(0), stream.outline.root.inputs[0]
    for stop in (1, 1500, 7499, 7501, 12_000, 20_000):
        leaping, stepping = (stream.build(mix, Context(stream, Known(())), 0, 0) for _ in range(2))
        steps = np.diff([0, *sorted(rng.integers(0, stop, 30)), stop]).tolist()
        moved = sum(stepping.advance(step, Sink(listed=True) if step % 2 else None) for step in steps)
        assert leaping.advance(stop, None) == moved == min(stop, stream.length())
        assert leaping.state() == stepping.state()


def test_skipping_far_lists_no_rows():
    mixed = dc.mix([dc.range(10**9), dc.range(-(10**9), 0)], [3, 1])
    assert ids(mixed.skip(10**9).take(2)) == [750_000_000, 750_000_001]


def test_new_weights_hold_from_a_resume_on(service):
    def mixed(weights):
        return dc.mix([dc.range(300).shuffle(), dc.range(B, B + 300)], weights).batch(50)

    before, state = interrupted(mixed([9, 1]), service, 2)
    after = resumed(mixed([1, 4]), service, state)
    assert [(batch["id"] >= B).sum() for batch in before + after[:2]] == [5, 5, 40, 40]
    assert sorted(ids(before + after)) == [*range(300), *range(B, B + 300)]
    assert max(ids(resumed(mixed([1, 0]), service, state))) < B


@pytest.mark.parametrize(
    "above", [lambda p: p.map(same), lambda p: p.shuffle(window_rows=700).map_batches(same, batch_size=300)]
)
def test_new_weights_wait_for_the_rows_that_a_later_stage_has_begun(service, above):
    def mixed(weights):
        return above(dc.mix([dc.range(5000), dc.range(B, B + 5000)], weights)).batch(50)

    before, state = interrupted(mixed([9, 1]), service, 3)
    after = resumed(mixed([1, 4]), service, state)
    assert sorted(ids(before + after)) == [*range(5000), *range(B, B + 5000)]
    assert 0.75 < np.mean(np.array(ids(after[40:80])) >= B) < 0.85


def test_a_live_job_must_agree_on_the_weights(service):
    def join(weights):
        return dc.distribute(dc.mix([dc.range(9), dc.range(9)], weights), service, job_name="weights")

    with join([7, 3]), join([0.7, 0.3]), pytest.raises(dc.ConflictError, match=r"weighting is \[\[0.7, 0.3"):
        join([1, 1])


def test_lengths_are_known(service):
    a, b = dc.range(10), dc.range(100)
    for pipeline in dc.concat(a, b), dc.mix([a, b], [0, 1]), dc.mix([a, b.repeat()], [1, 3], until="first"):
        with dc.distribute(pipeline, service) as dataset:
            assert len(dataset) == len(list(dataset))


def test_inputs_draw_their_own_random_numbers():
    noisy = dc.range(20).map(lambda row, rng: {"id": int(rng.integers(1 << 60))})
    assert len(set(ids(dc.concat(noisy, noisy)))) == 40


def test_combining_does_not_change_the_rows_that_take_picks(tmp_path):
    rows = dc.read_parquet(write_ids(tmp_path, [500, 500], row_group_size=100), "id")
    picked = rows.filter(lambda row, rng: rng.random() < 0.5).shuffle(3).take(50)
    assert ids(dc.concat(dc.range(B, B + 1), picked).map(same))[1:] == ids(picked)


def test_a_split_after_concat_keeps_equal_keys_together():
    held, rest = dc.concat(dc.range(200), dc.range(200)).split(0.3, key="id")
    assert not set(ids(held)) & set(ids(rest))
    assert len(ids(held) + ids(rest)) == 400


def test_columns_may_be_reordered_but_not_retyped():
    ab, ba = (dc.from_arrow(pa.table(columns)) for columns in ({"a": [1], "b": ["x"]}, {"b": ["y"], "a": [2]}))
    assert list(dc.concat(ab, ba)) == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
    with pytest.raises(dc.SchemaError, match="'a' is int64 in source 0 and double in source 1"):
        list(dc.mix([ab, dc.from_arrow(pa.table({"a": [0.5], "b": ["z"]}))]))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda a: dc.mix(a), TypeError, "list of pipelines"),
        (lambda a: dc.mix([]), ValueError, "at least one"),
        (lambda a: dc.mix([a, [1]]), TypeError, "input 1"),
        (lambda a: dc.mix([a, a], [1]), ValueError, "2 pipelines but 1 weights"),
        (lambda a: dc.mix([a, a], [1, float("nan")]), ValueError, "finite"),
        (lambda a: dc.mix([a, a], [2, -1]), ValueError, "below 0"),
        (lambda a: dc.mix([a, a], until="last"), ValueError, "until"),
        (lambda a: dc.mix([a, a.batch(2)]), ValueError, r"mix\(\[...\]\).batch"),
        (lambda a: dc.concat(a.repeat(), a), ValueError, "endless"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build(dc.range(4))
