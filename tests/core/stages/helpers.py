"""Inputs and checks that the tests of transforms share."""

import contextlib
import itertools
import json

import numpy as np
import pyarrow as pa

import dataset_client as dc
from tests.contract import check_contract
from tests.support import DEADLINE, plain, side_by_side


def documents(lengths, first=1):
    """Row i has `lengths[i]` tokens. No token comes twice, and none is 0."""
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, np.arange(first, first + offsets[-1], dtype=np.int32))
    return pa.table({"id": np.arange(len(lengths)), "tokens": tokens})


def same(row):
    return row


def check_everywhere(rows, size, service, **contract):
    """The contract for one consumer, two coordinated ones and two that share a job. Returns one consumer's batches."""
    batches = check_contract(rows.batch(2 * size, "pad"), service, **contract)
    pipeline = rows.batch(size, "pad")

    with contextlib.ExitStack() as stack:

        def join(name, **options):
            return stack.enter_context(dc.distribute(pipeline, service, job_name=name, timeout=DEADLINE, **options))

        pair = [join("coordinated", num_consumers=2, consumer_index=index) for index in (0, 1)]
        first, second = side_by_side(lambda dataset: [(batch, dataset.state_dict()) for batch in dataset], pair)
        assert [state for _, state in first] == [state for _, state in second]
        steps = zip(first, second, strict=True)
        joined = [{name: np.concatenate([a[name], b[name]]) for name in a} for (a, _), (b, _) in steps]
        assert plain(joined) == plain(batches)

        shares = side_by_side(list, [join("shared"), join("shared")])
    assert sorted(map(repr, plain(shares[0] + shares[1]))) == sorted(map(repr, plain(list(pipeline))))
    return batches


def coordinated_steps(service, pipeline, consumers, name, state=None, stop=None):
    """Each consumer's batch of each step, and the state that they all have then."""
    options = {"job_name": name, "num_consumers": consumers, "timeout": DEADLINE}
    with contextlib.ExitStack() as stack:
        datasets = [
            stack.enter_context(dc.distribute(pipeline, service, consumer_index=i, **options)) for i in range(consumers)
        ]
        for dataset in datasets if state else ():
            dataset.load_state_dict(json.loads(json.dumps(state)))
        steps = list(itertools.islice(zip(*datasets, strict=True), stop))
        states = [dataset.state_dict() for dataset in datasets]
    assert all(each == states[0] for each in states)
    return steps, states[0]


def interrupted(pipeline, service, steps):
    """The first batches, and the state after them."""
    with dc.distribute(pipeline, service, timeout=DEADLINE) as dataset:
        batches = [batch for _, batch in zip(range(steps), dataset, strict=False)]
        return batches, json.loads(json.dumps(dataset.state_dict()))


def resumed(pipeline, service, state):
    with dc.distribute(pipeline, service, timeout=DEADLINE) as dataset:
        dataset.load_state_dict(state)
        return list(dataset)
