"""Errors that are the user's to fix. Their messages are shown with no traceback."""

from enum import Enum, auto

_MAX_LINE_LENGTH = 300


class TypicaError(Exception):
    """A command cannot go on. The message is one line that says what to do."""


class RequestError(TypicaError):
    """One request cannot be served. The fields are those of OpenAI's error object."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class FailureKind(Enum):
    """Says why a request failed. The API picks the HTTP status for each kind."""

    BAD_REQUEST = auto()
    """The request asks for something impossible, such as an invalid grammar."""
    MODEL_ERROR = auto()
    """The model or the engine went wrong, through no fault of the request."""
    UNAVAILABLE = auto()
    """The server cannot do the work now, and another try may succeed."""
    READER_TOO_SLOW = auto()
    """The client fell too far behind in reading its reply."""
    MEMORY_FULL = auto()
    """The reply outgrew the memory that is left for clients."""


class RequestFailed(Exception):
    """The engine could not complete a request. The message is meant for its client."""

    def __init__(
        self, message: str, kind: FailureKind = FailureKind.BAD_REQUEST
    ) -> None:
        super().__init__(message)
        self.kind = kind


def first_line(error: BaseException) -> str:
    """Returns what the root cause of an error says, cut to fit in one line of ours."""
    while error.__cause__ is not None:
        error = error.__cause__
    line, _, _ = str(error).strip().partition("\n")
    return line[:_MAX_LINE_LENGTH] or type(error).__name__
