"""Mistral's Tekken tokenizer, which many checkpoints carry with Llama 3's regex in place of its own."""

from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_REGEX = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_CONTROL_TOKENS = 1000


def fix_mistral_regex(tokenizer: PreTrainedTokenizerFast) -> None:
    """Gives a Tekken tokenizer the regex that Mistral trains with, and leaves any other alone.

    The option of this name in transformers goes by `config.json`. So it misses a finetune that was
    saved again, and breaks a model of Mistral's shape that has another tokenizer.
    """
    if _has_tekken_vocabulary(tokenizer) or _is_flagged_and_splits_wrongly(tokenizer):
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_REGEX), behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )


def _has_tekken_vocabulary(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Its bytes follow the control tokens, in order. Finetunes rename those tokens, but move none."""
    token_to_id = tokenizer.backend_tokenizer.token_to_id
    return all(
        token_to_id(symbol) == _CONTROL_TOKENS + byte
        for byte, symbol in bytes_to_unicode().items()
    )


def _is_flagged_and_splits_wrongly(tokenizer: PreTrainedTokenizerFast) -> bool:
    """For a vocabulary that was renumbered. transformers sets the attribute on those that it suspects."""
    backend = tokenizer.backend_tokenizer
    if not hasattr(backend, "fix_mistral_regex") or tokenizer.bos_token != "<s>":
        return False
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str("'The")] == [
        "'T",
        "he",
    ]
