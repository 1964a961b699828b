"""This release, and which others it can work with."""

from dataset_core.errors import ConflictError

RELEASE = "0.3.0"
#: Every call to the dispatcher states the caller's release under this key.
HEADER = "dataset-service-release"


def check_peer(release: str | None, peer: str) -> None:
    """Releases with the same first two numbers share their protocol and their order of rows."""
    if release is None or release.split(".")[:2] != RELEASE.split(".")[:2]:
        theirs = "states no release, as those before 0.3 do" if release is None else f"has release {release[:40]!r}"
        raise ConflictError(
            f"this {peer} {theirs}, and the dispatcher has release {RELEASE} of dataset-service. "
            "Install the same release on the dispatcher, the workers and the trainers."
        )
