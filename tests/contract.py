"""The guarantees that every source and transform keeps."""

import json

import dataset_client as dc
from tests.support import DEADLINE, ids, plain


def check_contract(pipeline, service, *, key="id", expected=None):
    """Checks a finite pipeline of a few dozen batches at most, and returns them.

    The service gives what `list(pipeline)` gives, and a state saved at any batch resumes at the next one.
    Each row comes once: `key` holds the `expected` values in some order, or, without those, no value twice.
    Pass `key=None` where no column tells rows apart.
    """
    batches = list(pipeline)
    local = plain(batches)
    assert batches, "an empty pipeline proves nothing"
    if key is not None:
        found = ids(batches, key)
        assert sorted(found) == sorted(set(found) if expected is None else expected)

    with dc.distribute(pipeline, service, timeout=DEADLINE) as dataset:
        served, states = [], [dataset.state_dict()]
        for batch in dataset:
            served.append(batch)
            states.append(dataset.state_dict())
    assert plain(served) == local

    with dc.distribute(pipeline, service, timeout=DEADLINE) as dataset:
        for step, state in enumerate(states):
            dataset.load_state_dict(json.loads(json.dumps(state)))
            assert plain(list(dataset)) == local[step:], f"resumed after {step} batches"
    return batches
