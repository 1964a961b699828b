"""The errors that the service raises, and their form on the wire."""

import re

from dataset_core.protos import service_pb2 as pb

#: What follows :// if it has a password, which may hold a slash or an @. A port is none.
URL_PASSWORD = r"((?!\[)[^\s/:?]*:(?:[^\s/?]*|(?!\d*[/?])[^\s@]{1,256}))@"
_PASSWORD = re.compile(f"://{URL_PASSWORD}")
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"<>]*")
_SECRET = re.compile(r"(?i)([?&][\w.%-]{0,40}?(?:sig|token|key|secret|credential|pass|auth)[\w.%-]{0,40}=)[^&]*")
MOST_TEXT = 2000  # characters of an exception's text, which may hold a whole batch


def shortened(text: str, most: int = MOST_TEXT) -> str:
    """Without its middle, as a traceback ends with what matters most."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most:,} characters left out ...] {text[-most // 2 :]}"


def redact(text: str, *, whole_queries: bool = False) -> str:
    """Without the passwords and signatures of any URLs in it."""

    def query(found: re.Match[str]) -> str:
        return "" if whole_queries else _SECRET.sub(r"\1***", found[0])

    return _QUERY.sub(query, _PASSWORD.sub("://", text))


class DataServiceError(Exception):
    """Base of every error that is not a plain bad argument."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redact(str(message)))


class SourceError(DataServiceError):
    """Input is missing, unreadable, corrupt, or changed while it was read."""


class SchemaError(DataServiceError, ValueError):
    """A column is unknown, or its values do not fit its type."""


class UserFunctionError(DataServiceError):
    """A function of the pipeline raised. The message ends with its traceback."""

    def __init__(self, message: str, type_name: str = "", stage: str = "", file: str = "") -> None:
        super().__init__(message)
        self.type_name = type_name
        self.stage = stage
        self.file = file


class ShippingError(DataServiceError, TypeError):
    """The pipeline's code cannot be sent to, or loaded on, a worker."""


class ExecutorCrashError(DataServiceError):
    """The same piece of work killed its executor process on every attempt."""


class NondeterminismError(DataServiceError):
    """A recomputed block holds other rows than the one that was partly delivered."""


class UnavailableError(DataServiceError):
    """A server cannot be reached or started."""


class DeadlineError(DataServiceError, TimeoutError):
    """A wait reached its deadline. The message says what was awaited."""


class AuthenticationError(DataServiceError):
    """The token is missing or wrong."""


class NotFoundError(DataServiceError, ValueError):
    """The dispatcher does not know this dataset or job."""


class ConflictError(DataServiceError, ValueError):
    """A request disagrees with an existing job or dataset, or with what the cluster offers."""


class CheckpointError(DataServiceError, ValueError):
    """A position cannot be saved or restored exactly."""


class LimitError(DataServiceError):
    """A documented limit was exceeded."""


def changed_rows(before: int, now: int) -> NondeterminismError:
    return NondeterminismError(
        f"a block was computed again and holds other rows ({now}, where it had {before}), so rows would be lost "
        "or repeated. A filter, flat_map or map_batches must pick its rows from its input and from `rng`, "
        "`random` or `numpy.random` alone."
    )


def to_failure(error: DataServiceError) -> pb.Failure:
    # File names can hold lone surrogates, which protobuf refuses.
    def text(value: object) -> str:
        return str(value).encode(errors="backslashreplace").decode()

    failure = pb.Failure(kind=type(error).__name__, message=text(error))
    if isinstance(error, UserFunctionError):
        failure.type_name, failure.stage, failure.file = error.type_name, error.stage, text(error.file)
    return failure


def from_failure(failure: pb.Failure) -> DataServiceError:
    if failure.kind == UserFunctionError.__name__:
        return UserFunctionError(failure.message, failure.type_name, failure.stage, failure.file)
    kinds = {kind.__name__: kind for kind in DataServiceError.__subclasses__()}
    return kinds.get(failure.kind, DataServiceError)(failure.message)
