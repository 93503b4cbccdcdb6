"""Repairs Mistral's Tekken tokenizer.

Many checkpoints carry it with Llama 3's pre-tokenizer regex in place of its own, which
splits text in ways that the model was not trained on.
"""

from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LOWER_CASE_WORD = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+"
CAPITALIZED_WORD = f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*"
TEKKEN_REGEX = "|".join(
    [
        LOWER_CASE_WORD,
        CAPITALIZED_WORD,
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_CONTROL_TOKEN_COUNT = 1000


def fix_mistral_regex(tokenizer: PreTrainedTokenizerFast) -> None:
    """Gives a Tekken tokenizer Mistral's own regex, and leaves any other alone.

    transformers has an option of this name, but it goes by `config.json`. So it misses
    a finetune that was saved again, and breaks a model of Mistral's shape that has
    another tokenizer.
    """
    if _has_tekken_vocabulary(tokenizer) or _is_flagged_and_splits_wrongly(tokenizer):
        steps = [
            pre_tokenizers.Split(Regex(TEKKEN_REGEX), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _has_tekken_vocabulary(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Says whether the 256 bytes follow the control tokens in order, as in Tekken.

    Finetunes rename the control tokens, but do not move any token.
    """
    backend = tokenizer.backend_tokenizer
    for byte, symbol in bytes_to_unicode().items():
        if backend.token_to_id(symbol) != _CONTROL_TOKEN_COUNT + byte:
            return False
    return True


def _is_flagged_and_splits_wrongly(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Recognizes a Tekken tokenizer that has the wrong regex and renumbered tokens."""
    backend = tokenizer.backend_tokenizer
    # transformers sets this attribute on the tokenizers that it suspects.
    is_flagged = hasattr(backend, "fix_mistral_regex")
    if not is_flagged or tokenizer.bos_token != "<s>":
        return False
    # Llama 3's regex takes "'T" for a contraction, and Tekken's does not.
    words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str("'The")]
    return words == ["'T", "he"]
