"""Errors that are the user's to fix. Their messages are shown as they are, with no traceback."""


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
    """What a library's error says, short enough for one line of ours. Wrappers give way to their cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
