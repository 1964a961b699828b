"""Whether two registered datasets give the same rows."""

import itertools

from dataset_core.order.outline import Outline
from dataset_core.protos import service_pb2 as pb


def is_twin(theirs: pb.Dataset, yours: pb.Dataset) -> bool:
    """Whether they were built alike, so that one description serves both."""
    names = ("structure", "outline", "code", "sources")
    return theirs.opening.settings == yours.opening.settings and all(
        getattr(theirs, n) == getattr(yours, n) for n in names
    )


def differences(theirs: pb.Dataset, yours: pb.Dataset, *, batching: bool) -> list[str]:
    """One line for each way in which the two differ. Inputs are compared once both are described."""
    old, new = Outline.from_json(theirs.outline), Outline.from_json(yours.outline)
    structures = theirs.structure, yours.structure
    if not (theirs.sources and yours.sources):  # one is from a release before 0.3, which moved stages about
        structures = theirs.description.old_structure, yours.description.old_structure
        structures = structures if all(structures) else ("", "")
    pairs: list[tuple[str, object, object]] = [
        ("pipeline", *structures),
        ("skip_errors", old.skip_budget, new.skip_budget),
    ]
    if batching:
        pairs.append(("batching", old.batching, new.batching))
    if structures[0] == structures[1]:
        pairs.append(("weighting", old.root.all_weights(), new.root.all_weights()))
        pairs += (("function code", *pair) for pair in itertools.zip_longest(theirs.code, yours.code))
        for a, b in zip(theirs.description.scans, yours.description.scans, strict=False):
            if a.fingerprint != b.fingerprint or (a.contents and b.contents and a.contents != b.contents):
                pairs.append(
                    (
                        "input",
                        f"{a.summary} [{a.fingerprint}{a.contents[:8]}]",
                        f"{b.summary} [{b.fingerprint}{b.contents[:8]}]",
                    )
                )
    return [f"{what} is {a}, yours is {b}" for what, a, b in pairs if a != b]
