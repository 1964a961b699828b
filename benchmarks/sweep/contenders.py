"""Who competes in `benchmarks.sweep`, on which cases, and in which environment."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.sweep.cases import Case

_RAY, _TENSORFLOW = "ray-adaptor", "tensorflow-adaptor"


class Entry(NamedTuple):
    function: str
    """The `module:name` of a function from a `Trial` to its `Timing`."""
    environment: str | None = None


class Peer(NamedTuple):
    title: str
    entry: Entry
    can_do: Callable[[Case], bool]


def _bare_job_for(*adaptors: str) -> Callable[[Case], bool]:
    """The peer runs any bare job, for a trainer that takes NumPy arrays or is one of these kinds."""
    return lambda case: case.job is not None and case.adaptor in (None, *adaptors)


PEERS = {
    "dataloader": Peer("DataLoader", Entry("benchmarks.sweep.dataloader:run"), _bare_job_for("torch", "jax")),
    "grain": Peer("Grain", Entry("benchmarks.sweep.on_grain:run", "grain"), _bare_job_for()),
    "ray": Peer(
        "Ray Data",
        Entry("benchmarks.sweep.on_ray:run", _RAY),
        lambda case: case.one_shape and _bare_job_for("ray")(case),
    ),
    "tf": Peer("tf.data", Entry("benchmarks.sweep.on_tensorflow:run", _TENSORFLOW), lambda case: bool(case.tf_data)),
}


def service_for(case: Case) -> Entry:
    return Entry("benchmarks.sweep.service:run", {"ray": _RAY, "tensorflow": _TENSORFLOW}.get(case.adaptor))


def ceiling_for(case: Case) -> Entry:
    if case.job is None:
        return Entry("benchmarks.sweep.on_tensorflow:ceiling", _TENSORFLOW)
    return Entry("benchmarks.sweep.ceiling:run")
