"""The service against a model of plain generators, on any order of stages, files, consumers and block sizes."""

import itertools
import random

import pytest

import dataset_client as dc
from dataset_core.order import stream
from dataset_core.order.cutting import Cost
from tests.core.stages.helpers import coordinated_steps
from tests.reliability import model
from tests.support import ids, write_ids


def files_in(folder):
    numbers = itertools.count()

    def source(rng):
        sizes, place = [rng.randint(1, 40) for _ in range(rng.randint(1, 4))], folder / str(next(numbers))
        kind = rng.choice(["parquet", "csv", "other"])
        if kind == "parquet":
            return dc.read_parquet(write_ids(place, sizes, rng.choice([3, 16, None])), "id"), sum(sizes)
        if kind == "other":
            return model.numbers(rng)
        place.mkdir()
        for number, edges in enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))):
            (place / f"{number}.csv").write_text("id\n" + "".join(f"{row}\n" for row in range(*edges)))
        return dc.read_csv(place), sum(sizes)

    return source


def reverse(batch):
    return {name: values[::-1] for name, values in batch.items()}


def read_steps(service, pipeline, consumers, name, state=None, stop=None):
    steps, state = coordinated_steps(service, pipeline, consumers, name, state, stop)
    return [[ids([batch]) for batch in step] for step in steps], state


@pytest.mark.parametrize("seed", range(40))
def test_the_service_gives_what_plain_generators_would(service, tmp_path, monkeypatch, seed):
    rng, sizes = random.Random(seed), random.Random(seed)
    drawn = model.draw(rng, rng.randint(1, 5), files_in(tmp_path), more=model.COSTLY * (seed % 10 == 0))
    size, remainder, before, after = rng.randint(1, 4), rng.choice(["drop", "pad"]), *rng.choices(range(1, 9), k=2)
    last, count = rng.choice([None, "map", "take", "skip", "repeat"]), rng.randint(1, 6)
    last = None if last == "repeat" and drawn.repeats else last
    passes = [drawn.model() for _ in range(1 + (last == "repeat"))]
    pipeline = drawn.pipeline.batch(size, remainder)
    pipeline = getattr(pipeline, last)({"map": reverse, "repeat": 2}.get(last, count)) if last else pipeline

    def expected(passes, consumers):
        steps = [step for rows in passes for step in model.steps(rows, size, consumers, remainder)]
        return [[batch[::-1] for batch in step] for step in steps] if last == "map" else steps

    if last == "skip":
        passes = [passes[0][count * size * before :]]
    whole = expected(passes, before)[: count if last == "take" else None]
    monkeypatch.setattr(
        Cost, "block_rows", lambda self, stream, node, *_: stream.group_rows(node) * sizes.choice([1, 3, 50])
    )
    done = rng.randint(1, len(whole)) if whole else None
    steps, state = read_steps(service, pipeline, before, f"{seed} before", stop=done)
    assert steps == whole[:done]
    if done:
        in_first = len(expected(passes[:1], before))
        passes = passes if done <= in_first else passes[1:]
        passes[0] = passes[0][(done if done <= in_first else done - in_first) * size * before :]
        rest = expected(passes, after)[: count - done if last == "take" else None]
        assert read_steps(service, pipeline, after, f"{seed} after", state)[0] == rest


@pytest.mark.parametrize("seed", range(100))
def test_a_pipeline_in_this_process_gives_what_plain_generators_would(seed):
    rng = random.Random(seed)
    drawn = model.draw(rng, rng.randint(1, 7))
    assert ids(drawn.pipeline) == drawn.model()


@pytest.mark.parametrize("seed", range(6))
def test_padded_steps_hold_the_models_rows_when_resumed_at_every_step(service, tmp_path, monkeypatch, seed):
    rng, ending, limits = random.Random(seed), ["padded", "buckets", "tokens"][seed % 3], [1, 3, 5]
    drawn = model.draw(rng, rng.randint(0, 3), files_in(tmp_path), more=model.COSTLY * 2)
    left, rows = drawn.model()[:24], model.with_boxes(drawn.pipeline.take(24))
    monkeypatch.setattr(stream, "STEPS_PER_BUCKET", 1)
    state = None
    for turn in itertools.count():
        consumers, size = rng.randint(1, 3), rng.randint(2, 5)
        if ending == "padded":
            pipeline = rows.padded_batch(size, "pad", multiple=2, pad=-1)
        else:
            sizing = {"tokens": 3 * size} if ending == "tokens" else {"n": size}
            pipeline = rows.bucket_by_length("boxes", limits, pad=-1).batch(remainder="pad", **sizing)
        steps, state = coordinated_steps(service, pipeline, consumers, f"padded {seed} {turn}", state, 1)
        if not steps:
            break
        given = [ids([batch]) for batch in steps[0]]
        if ending == "padded":
            assert given == model.steps(left, size, consumers, "pad")[0]
            lengths = [-(-max((each % 6 for each in batch), default=1) // 2) * 2 for batch in given]
        else:
            lengths = [min(each for each in limits if each >= max(x % 6 for x in ids(steps[0])))] * consumers
        for batch, numbers, length in zip(steps[0], given, lengths, strict=True):
            assert batch["boxes"].shape == (3 * size // length if ending == "tokens" else size, length, 2)
            assert batch["boxes"][: len(numbers)].tolist() == model.padded(numbers, length)
            for number in numbers:
                left.remove(number)
    assert not left
