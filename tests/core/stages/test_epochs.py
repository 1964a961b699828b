"""Functions that ask for the epoch."""

import dataset_client as dc
from tests.support import ids


class Stamp:
    def __call__(self, row, rng, *, epoch):
        return {**row, "row": epoch}


def test_every_kind_of_function_is_told_the_epoch_in_every_pass_and_after_a_resume(service):
    rows = dc.range(40).shuffle().map(Stamp).filter(lambda row, epoch: row["id"] >= epoch)
    rows = rows.map_batches(lambda batch, epoch=0: {**batch, "group": batch["id"] * 0 + epoch}).repeat(2)
    pipeline = rows.batch(30).map(lambda batch, epoch: {**batch, "step": [epoch]})

    def seen(batches):
        return min(ids(batches)), {each for name in ("row", "group", "step") for each in ids(batches, name)}

    assert seen(list(pipeline.iterate(epoch=5))) == (5, {5})
    with dc.distribute(pipeline, service) as dataset:
        assert [seen(list(dataset)) for _ in range(3)] == [(0, {0}), (1, {1}), (2, {2})]
        next(batches := iter(dataset))
        state = dataset.state_dict()
        batches.close()
    with dc.distribute(pipeline, service) as dataset:
        dataset.load_state_dict(state)
        assert seen(list(dataset))[1] == seen(list(pipeline.iterate(state=state)))[1] == {3}


def test_a_function_keeps_an_epoch_of_its_own():
    assert ids(dc.range(1).map(lambda row, epoch=7: {"id": epoch})) == [7]
