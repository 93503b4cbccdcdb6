"""Errors that are the user's to fix. Their messages are shown with no traceback."""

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


def first_line(error: BaseException) -> str:
    """Returns what the root cause of an error says, cut to fit in one line of ours."""
    while error.__cause__ is not None:
        error = error.__cause__
    line, _, _ = str(error).strip().partition("\n")
    return line[:_MAX_LINE_LENGTH] or type(error).__name__
