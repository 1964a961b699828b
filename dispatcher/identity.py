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
    structures, code = (theirs.structure, yours.structure), (list(theirs.code), list(yours.code))
    if bool(theirs.sources) != bool(yours.sources):  # one is from a release before 0.3, which moved stages about
        structures = _old_structure(theirs), _old_structure(yours)
        structures = structures if all(structures) else ("", "")
        code = _old_code(theirs, old if yours.sources else new), _old_code(yours, old if yours.sources else new)
    pairs: list[tuple[str, object, object]] = [
        ("pipeline", *structures),
        ("skip_errors", old.skip_budget, new.skip_budget),
    ]
    if batching:
        pairs.append(("batching", old.batching, new.batching))
        tokens = [each.bucketing.tokens if each.bucketing else 0 for each in (old, new)]
        pairs.append(("budget of tokens", tokens[0], tokens[1]))
    if structures[0] == structures[1]:
        pairs.append(("weighting", old.root.all_weights(), new.root.all_weights()))
        pairs += (("function code", *pair) for pair in itertools.zip_longest(*code))
        for a, b in zip(theirs.description.scans, yours.description.scans, strict=False):
            if a.fingerprint != b.fingerprint or (a.contents and b.contents and a.contents != b.contents):
                pairs.append(("input", _input(a), _input(b)))
    return [f"{what} is {a}, yours is {b}" for what, a, b in pairs if a != b]


def _input(scan: pb.ScanInfo) -> str:
    return f"{scan.summary} [{scan.fingerprint}{scan.contents[:8]}]"


def _old_structure(dataset: pb.Dataset) -> str:
    """As those releases spelled it. Empty until a worker has worked that out."""
    if not dataset.sources:
        return dataset.structure
    return dataset.description.old_structure or dataset.description.structure


def _old_code(dataset: pb.Dataset, stored: Outline) -> list[str]:
    """Each function once, since those releases listed one that follows `mix` or `concat` for every input.

    After `take`, `skip` or `mix` their digest of a `map_batches` covered a flag that is no longer set, so only its
    name can be compared.
    """
    flagged = stored.root.uses("take", "skip", "mix")
    code = [each.rpartition(" ")[0] if flagged and each.startswith("map_batches") else each for each in dataset.code]
    return list(dict.fromkeys(reversed(code)))[::-1]
