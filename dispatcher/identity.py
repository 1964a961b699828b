"""Whether two registered datasets give the same rows."""

import itertools

from dataset_core.order.outline import Outline
from dataset_core.protos import service_pb2 as pb


def differences(theirs: pb.Dataset, yours: pb.Dataset, *, batching: bool) -> list[str]:
    """One line for each way in which the two differ. Inputs are compared once both are described."""
    old, new = Outline.from_json(theirs.outline), Outline.from_json(yours.outline)
    pairs: list[tuple[str, object, object]] = [
        ("pipeline", theirs.structure, yours.structure),
        ("skip_errors", old.skip_budget, new.skip_budget),
    ]
    if batching:
        pairs.append(("batching", old.batching, new.batching))
    if theirs.structure == yours.structure:
        pairs.append(("weighting", old.root.all_weights(), new.root.all_weights()))
        pairs += (("function code", *pair) for pair in itertools.zip_longest(theirs.code, yours.code))
        for a, b in zip(theirs.description.scans, yours.description.scans, strict=False):
            if a.fingerprint != b.fingerprint:
                pairs.append(("input", f"{a.summary} [{a.fingerprint}]", f"{b.summary} [{b.fingerprint}]"))
    return [f"{what} is {a}, yours is {b}" for what, a, b in pairs if a != b]
