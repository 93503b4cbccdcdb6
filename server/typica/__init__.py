"""An OpenAI-compatible inference server for typical sampling and BPE-dropout."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typica.bpe_dropout.encoder import BPEDropout

__version__ = "0.1.0"
__all__ = ["BPEDropout"]


def __getattr__(name: str) -> object:
    """Imports `BPEDropout` on first use, so that `import typica` loads no Numba."""
    if name == "BPEDropout":
        from typica.bpe_dropout.encoder import BPEDropout

        return BPEDropout
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
