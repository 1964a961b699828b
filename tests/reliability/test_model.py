"""The service against a model of plain generators, on any order of stages, files, consumers and block sizes."""

import itertools
import json
import random

import pytest

import dataset_client as dc
from dataset_core.order.cutting import Cost
from tests.reliability import model
from tests.support import DEADLINE, ids, write_ids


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
    options = {"job_name": name, "num_consumers": consumers, "timeout": DEADLINE}
    datasets = [dc.distribute(pipeline, service, consumer_index=i, **options) for i in range(consumers)]
    try:
        for dataset in datasets if state else ():
            dataset.load_state_dict(json.loads(json.dumps(state)))
        steps = [[ids([batch]) for batch in step] for step in itertools.islice(zip(*datasets, strict=True), stop)]
        states = [dataset.state_dict() for dataset in datasets]
        assert all(each == states[0] for each in states)
        return steps, states[0]
    finally:
        for dataset in datasets:
            dataset.close()


@pytest.mark.parametrize("seed", range(60))
def test_the_service_gives_what_plain_generators_would(service, tmp_path, monkeypatch, seed):
    rng, sizes = random.Random(seed), random.Random(seed)
    drawn = model.draw(rng, rng.randint(1, 5), files_in(tmp_path))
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
