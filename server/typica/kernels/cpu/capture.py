"""Records the jobs of a step, so that they can be replayed as one program."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

# These read no values, so a replay loses nothing by leaving them out.
_HARMLESS = (Tensor.__len__, Tensor.size, Tensor.view, Tensor.shape.__get__)  # type: ignore[attr-defined]


class Recording(TorchFunctionMode):
    """While it is entered, jobs are recorded and plain torch operations raise.

    Such an operation would run once, before its inputs were computed, and then be
    missing from every replay.
    """

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[bytes] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in _HARMLESS:
            raise RuntimeError(
                f"A captured step may call only primitives, not `{function.__name__}`."
            )
        return function(*args, **(kwargs or {}))


class _Recorder(Protocol):
    recording: Recording | None


_Self = TypeVar("_Self", bound=_Recorder)
_Operands = ParamSpec("_Operands")
_Result = TypeVar("_Result")


def recordable(
    primitive: Callable[Concatenate[_Self, _Operands], _Result],
) -> Callable[Concatenate[_Self, _Operands], _Result]:
    """Lets a primitive use torch during a recording, to make its output and its job."""

    @wraps(primitive)
    def call(
        kernels: _Self, /, *args: _Operands.args, **kwargs: _Operands.kwargs
    ) -> _Result:
        recording = kernels.recording
        if recording is None:
            return primitive(kernels, *args, **kwargs)
        recording.__exit__(None, None, None)
        try:
            return primitive(kernels, *args, **kwargs)
        finally:
            recording.__enter__()

    return call
