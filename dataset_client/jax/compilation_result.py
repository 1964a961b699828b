"""The outcome of compiling a step, as plain data."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Self

from dataset_core.errors import DataServiceError

OK = "OK"
RESOURCE_EXHAUSTED = "RESOURCE_EXHAUSTED"


@dataclass(frozen=True)
class MemoryUse:
    """The bytes that one run of a step needs on each device, as the compiler reports them."""

    argument_bytes: int
    output_bytes: int
    temp_bytes: int
    code_bytes: int
    alias_bytes: int  # Donated arguments that outputs reuse, counted in both.

    @property
    def total_bytes(self) -> int:
        """The figure that a memory budget is compared with."""
        return self.argument_bytes + self.output_bytes + self.temp_bytes + self.code_bytes - self.alias_bytes


@dataclass(frozen=True, repr=False)
class CompilationResult:
    """Whether a step compiled on all hosts. It does not contain the executable.

    Attributes:
        status: "OK", or the name of an XLA status code. Errors in tracing are "INVALID_ARGUMENT".
        error_message: Why each failing host failed.
        failed_hosts: The indices of those hosts.
        hlo: This host's optimised program, or its unoptimised one if it got no further.
        memory: This host's figures, if it compiled and the backend reports them.
    """

    status: str = OK
    error_message: str = ""
    failed_hosts: tuple[int, ...] = ()
    hlo: str = ""
    memory: MemoryUse | None = None

    @property
    def ok(self) -> bool:
        """Whether the step can run."""
        return self.status == OK

    @property
    def out_of_memory(self) -> bool:
        """Whether the compiler ran out of device memory, or the step exceeds the budget."""
        return self.status == RESOURCE_EXHAUSTED

    def to_json(self) -> str:
        """Returns text for `from_json`."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Restores the result that `to_json` was called on."""
        try:
            fields = json.loads(text)
            memory = fields["memory"] and MemoryUse(**fields["memory"])
            return cls(**{**fields, "failed_hosts": tuple(fields["failed_hosts"]), "memory": memory})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"Expected the output of CompilationResult.to_json, got {text[:80]!r}.") from error

    def __repr__(self) -> str:
        return (
            f"CompilationResult(status={self.status!r}, error_message={self.error_message!r}, "
            f"failed_hosts={self.failed_hosts}, hlo=<{len(self.hlo)} characters>, memory={self.memory})"
        )


class CompilationError(DataServiceError):
    """A step failed to compile on some host. `result` has the details."""

    result: CompilationResult


def compiler_status(error: Exception) -> str:
    """Returns the status code that XLA puts at the start of its messages."""
    match = re.match(r"([A-Z_]+):", str(error))
    return match[1] if match else "UNKNOWN"
