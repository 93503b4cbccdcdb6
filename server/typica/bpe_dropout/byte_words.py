"""A shortcut from text to words for the common byte-level tokenizers.

Dropout starts from a word's bytes, so an ordinary encoding is of use only for where the words start,
and it costs several times what dropout does. These tokenizers split by a pattern that sees no more
of a non-ASCII character than its class. With an ASCII stand-in for each class, `re` finds the same
words much sooner. The classes come from `tokenizers` itself, not from Python's Unicode tables.
"""

import re
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer
from tokenizers.pre_tokenizers import ByteLevel, Split

from typica.bpe_dropout.merge_table import Flags, Integers

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?[A-Za-z]+| ?\d+| ?[^\sA-Za-z\d]+|\s+(?!\S)|\s+"
_GPT2_WITH_LONE_DIGITS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?[A-Za-z]+|\d| ?[^\sA-Za-z\d]+|\s+(?![^\s\d])|\s+"
)
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN = _LLAMA3.replace("{1,3}", "")

_CLASSIFIED = 0x20000  # two planes, whose last code point is unassigned and stands for all later ones
_NO_STAND_IN = "\x80"
_MISSING = -1


class ByteWords:
    def __init__(
        self, tokenizer: Tokenizer, definition: dict[str, Any], pattern: str
    ) -> None:
        vocab = definition["model"]["vocab"]
        self._pattern = re.compile(pattern, re.ASCII)
        self._normalizer = tokenizer.normalizer
        added = [re.escape(token["content"]) for token in definition["added_tokens"]]
        self._added_token = re.compile("|".join(added) or "(?!)")
        self._byte_tokens = np.array(
            [vocab.get(character, _MISSING) for character in _byte_characters()]
        )
        self._whole_words = vocab if definition["model"]["ignore_merges"] else None

    def split(self, text: str) -> tuple[Integers, Flags] | None:
        """Unmerged tokens and which of them start a word, or None if the text needs the full tokenizer."""
        if self._added_token.search(text):
            return None
        if self._normalizer and self._normalizer.normalize_str(text) != text:
            return None
        data = np.frombuffer(text.encode(), np.uint8)
        tokens = self._byte_tokens.take(data)
        stand_ins = text if text.isascii() else _stand_ins(text)
        if (tokens == _MISSING).any() or _NO_STAND_IN in stand_ins:
            return None

        words = self._pattern.findall(stand_ins)
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        character_starts = (data & 0xC0 != 0x80).nonzero()[0]
        word_starts = character_starts[lengths.cumsum() - lengths]
        starts = np.zeros(len(data), np.bool_)
        starts[word_starts] = True
        if self._whole_words is None:
            return tokens, starts

        # Under `ignore_merges` a word of the vocabulary goes to the merge loop as its one token.
        spelled = data.tobytes().decode("latin-1").translate(_byte_characters())
        spans = pairwise([*word_starts.tolist(), len(data)])
        whole = np.array(
            [
                self._whole_words.get(spelled[start:end], _MISSING)
                for start, end in spans
            ],
            int,
        )
        whole_at_byte = whole[starts.cumsum() - 1]
        in_no_token = whole_at_byte == _MISSING
        kept = starts | in_no_token
        return np.where(in_no_token, tokens, whole_at_byte)[kept], starts[kept]


def byte_words(tokenizer: Tokenizer, definition: dict[str, Any]) -> ByteWords | None:
    """The shortcut for this tokenizer, if it has one."""
    model = definition["model"]
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return None
    if (
        definition["normalizer"] not in (None, {"type": "NFC"})
        or not definition["pre_tokenizer"]
    ):
        return None
    match definition["pre_tokenizer"].get(
        "pretokenizers", [definition["pre_tokenizer"]]
    ):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            pattern = _GPT2
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]:
            pattern = _GPT2_WITH_LONE_DIGITS
        case [
            {
                "type": "Split",
                "pattern": {"Regex": own},
                "behavior": "Isolated",
                "invert": False,
            },
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if own in (_LLAMA3, _QWEN):
            pattern = (
                own.replace(r"\p{L}+", "[A-Za-z]+")
                .replace(r"\p{L}", "A-Za-z")
                .replace(r"\p{N}", r"\d")
            )
        case _:
            return None
    _stand_in_table()  # built now, so that forked workers inherit it
    return ByteWords(tokenizer, definition, pattern)


def _stand_ins(text: str) -> str:
    code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    return _stand_in_table().take(code_points, mode="clip").tobytes().decode("latin-1")


@cache
def _stand_in_table() -> NDArray[np.uint8]:
    characters = re.sub("[\ud800-\udfff]", "!", "".join(map(chr, range(_CLASSIFIED))))
    table = np.full(_CLASSIFIED, ord("!"), np.uint8)
    # What the library's patterns call unassigned, its other steps may know from a newer Unicode.
    classes = {r"\p{L}+": "a", r"\p{N}+": "1", r"\s+": "\t", r"\p{Cn}+": _NO_STAND_IN}
    for members, stand_in in classes.items():
        for _, (start, end) in Split(
            Regex(members), "removed", invert=True
        ).pre_tokenize_str(characters):
            table[start:end] = ord(stand_in)
    table[:128] = np.arange(128)
    table[ord("ſ")] = ord("S")  # a pattern that ignores case takes the long s for an s
    return table


@cache
def _byte_characters() -> str:
    """By byte, its character in the vocabulary. Printable bytes are themselves; the rest follow in order."""
    alphabet = set(ByteLevel.alphabet())
    others = iter(sorted(character for character in alphabet if ord(character) > 255))
    return "".join(
        chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)
    )
