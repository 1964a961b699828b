"""Compiles a training step on all hosts before any of them reads a batch."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, overload

import jax
from jax.stages import Compiled, Wrapped

from dataset_client.jax.arguments import check_int
from dataset_client.jax.compilation_result import (
    OK,
    RESOURCE_EXHAUSTED,
    CompilationError,
    CompilationResult,
    MemoryUse,
    compiler_status,
)
from dataset_client.jax.hosts import HostGroup, require_equal
from dataset_client.jax.specs import BatchSharding, ElementSpec, HasElementSpec, batch_spec
from dataset_core.errors import shortened

_STEP = "compile_step"


@overload
def compile_step(
    step: Callable[..., Any],
    dataset: HasElementSpec | ElementSpec,
    *args: Any,
    sharding: BatchSharding = ...,
    columns: Sequence[str] | None = ...,
    num_consumers: int | None = ...,
    memory_budget_bytes: int | None = ...,
    hosts: HostGroup | None = ...,
    check: Literal[True] = ...,
) -> tuple[Compiled, CompilationResult]: ...


@overload
def compile_step(
    step: Callable[..., Any],
    dataset: HasElementSpec | ElementSpec,
    *args: Any,
    sharding: BatchSharding = ...,
    columns: Sequence[str] | None = ...,
    num_consumers: int | None = ...,
    memory_budget_bytes: int | None = ...,
    hosts: HostGroup | None = ...,
    check: bool,
) -> tuple[Compiled | None, CompilationResult]: ...


def compile_step(
    step: Callable[..., Any],
    dataset: HasElementSpec | ElementSpec,
    *args: Any,
    sharding: BatchSharding = None,
    columns: Sequence[str] | None = None,
    num_consumers: int | None = None,
    memory_budget_bytes: int | None = None,
    hosts: HostGroup | None = None,
    check: bool = True,
) -> tuple[Compiled | None, CompilationResult]:
    """Compiles `step(*args, batch)` for the dataset's global batch, without running it. All hosts call it.

    Args:
        step: A function, or its `jax.jit` if it needs options such as `donate_argnums`.
        dataset: A dataset or its `element_spec`; or a `DeviceFeed`, which knows its sharding and columns.
        *args: The arguments before the batch: pytrees of arrays or of `jax.ShapeDtypeStruct`.
        sharding: The batch's layout on the devices: one sharding, or one for each column.
        columns: The columns that the step receives; by default all.
        num_consumers: How many consumers' batches make a global batch; by default the dataset's, or 1.
        memory_budget_bytes: A step that needs more than this on a device fails as out of memory.
        hosts: Where the hosts meet; by default `HostGroup()`.
        check: If false, a failure to compile is returned, with no executable, and not raised.

    Returns:
        The executable, which refuses other shapes and never recompiles, and the result.

    Raises:
        CompilationError: On every host, if the step failed on any.
        HostMismatchError: On every host, if they compiled it for different shapes.
        HostFailedError: Another host passed a bad argument.
    """
    hosts = hosts or HostGroup()
    with hosts.reporting(_STEP):
        if not callable(step):
            raise TypeError(f"step must be a function of (*args, batch), got {type(step).__name__}.")
        if memory_budget_bytes is not None:
            check_int("memory_budget_bytes", memory_budget_bytes, 1)
        batch = batch_spec(dataset, sharding, columns=columns, num_consumers=num_consumers)

    attempt = _compile(step, (*args, batch), memory_budget_bytes)
    result = _agree(hosts, attempt)
    if result.ok:
        return attempt.executable, result
    if not check:
        return None, result
    name = getattr(step, "__name__", type(step).__name__)
    failure = CompilationError(f"The step {name!r} failed to compile on {result.error_message}")
    failure.result = result
    raise failure from attempt.error


@dataclass
class _Attempt:
    """How far this host got."""

    result: CompilationResult = field(default_factory=CompilationResult)
    signature: dict[str, str] = field(default_factory=dict)
    executable: Compiled | None = None
    error: Exception | None = None

    def fail(self, status: str, message: str) -> None:
        self.result = replace(self.result, status=status, error_message=message)


def _compile(step: Callable[..., Any], args: tuple[Any, ...], budget: int | None) -> _Attempt:
    attempt = _Attempt()
    try:
        lowered = (step if isinstance(step, Wrapped) else jax.jit(step)).lower(*args)
        attempt.signature = _signature(lowered.args_info[0])
        attempt.result = CompilationResult(hlo=lowered.as_text())
        attempt.executable = lowered.compile()
    except Exception as error:  # Tracing runs the user's code, and the other hosts must hear of anything.
        from_compiler = isinstance(error, jax.errors.JaxRuntimeError)
        attempt.error = error
        attempt.fail(
            compiler_status(error) if from_compiler else "INVALID_ARGUMENT",
            f"{type(error).__name__}: {error}",
        )
        return attempt

    memory = _memory_use(attempt.executable)
    attempt.result = CompilationResult(hlo=attempt.executable.as_text() or attempt.result.hlo, memory=memory)
    if budget is None:
        return attempt
    if memory is None:
        attempt.fail("UNIMPLEMENTED", "This backend reports no memory figures to check. Leave out memory_budget_bytes.")
    elif memory.total_bytes > budget:
        attempt.fail(
            RESOURCE_EXHAUSTED,
            f"The step needs {memory.total_bytes:,} bytes on each device, over the budget of {budget:,}: "
            f"{memory}. Use a smaller batch, shard or donate arguments, or raise memory_budget_bytes.",
        )
    return attempt


def _signature(args_info: Any) -> dict[str, str]:
    return {
        f"argument {jax.tree_util.keystr(path)}": f"{info.dtype}{list(info.shape)}"
        for path, info in jax.tree.leaves_with_path(args_info)
    }


def _memory_use(executable: Compiled) -> MemoryUse | None:
    stats = executable.memory_analysis()
    if stats is None:
        return None
    return MemoryUse(
        argument_bytes=stats.argument_size_in_bytes,
        output_bytes=stats.output_size_in_bytes,
        temp_bytes=stats.temp_size_in_bytes,
        code_bytes=stats.generated_code_size_in_bytes,
        alias_bytes=stats.alias_size_in_bytes,
    )


def _agree(hosts: HostGroup, attempt: _Attempt) -> CompilationResult:
    """Returns this host's result, with the status and message that all hosts share."""
    own = attempt.result
    reports = hosts.exchange(
        _STEP,
        {
            "index": hosts.index,
            "status": own.status,
            "message": shortened(own.error_message),
            "digest": _digest(attempt.signature),
        },
    )
    failed = {label: report for label, report in reports.items() if report["status"] != OK}
    if failed:
        by_message: dict[str, list[str]] = {}
        for label, report in failed.items():
            by_message.setdefault(report["message"], []).append(label)
        return replace(
            own,
            status=next(iter(failed.values()))["status"],
            error_message="\n".join(f"{', '.join(labels)}: {text}" for text, labels in by_message.items()),
            failed_hosts=tuple(report["index"] for report in failed.values()),
        )
    # A model may have thousands of arguments, so they travel only when there is a difference to name.
    if len({report["digest"] for report in reports.values()}) > 1:
        require_equal(
            "the step's arguments",
            hosts.exchange(f"{_STEP}/arguments", attempt.signature),
            "Use the same model, batch size and columns on all hosts.",
        )
    return own


def _digest(signature: dict[str, str]) -> str:
    return hashlib.sha256(repr(sorted(signature.items())).encode()).hexdigest()
