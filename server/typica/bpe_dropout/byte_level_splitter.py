"""A fast path from text to words for the common byte-level tokenizers.

Dropout starts from a word's bytes, so it needs an ordinary encoding only to learn where
the words start, and that encoding costs several times what dropout does.

These tokenizers split by a regex that sees only the class of a non-ASCII character:
letter, number, space or other. We replace each such character with a *stand-in*, an
ASCII character of its class, and `re` then finds the same words much sooner. The
classes come from `tokenizers` itself, whose Unicode version may not be Python's.
"""

import re
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer
from tokenizers.pre_tokenizers import ByteLevel, Split

from typica.bpe_dropout.merge_table import Flags, Integers

# These regexes are written for ASCII. They split as the built-in pre-tokenizers do.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?[A-Za-z]+| ?\d+| ?[^\sA-Za-z\d]+|\s+(?!\S)|\s+"
_GPT2_WITH_LONE_DIGITS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?[A-Za-z]+|\d| ?[^\sA-Za-z\d]+|\s+(?![^\s\d])|\s+"
)
# These regexes are written as they stand in `tokenizer.json`.
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN = _LLAMA3.replace("{1,3}", "")
_MATCHES_NOTHING = "(?!)"

# The table of stand-ins covers two Unicode planes. Their last code point is unassigned,
# and stands for all later ones.
_TABLE_LENGTH = 0x20000
_NO_STAND_IN = "\x80"
_STAND_IN_FOR_OTHERS = "!"
_STAND_IN_BY_CLASS = {
    r"\p{L}+": "a",
    r"\p{N}+": "1",
    r"\s+": "\t",
    # What the library's regexes call unassigned, its other steps may know from a newer
    # version of Unicode.
    r"\p{Cn}+": _NO_STAND_IN,
}

_NOT_IN_VOCAB = -1


class SplitText(NamedTuple):
    """Holds a text's tokens before any merge, and says which of them start a word."""

    tokens: Integers
    starts_word: Flags


class ByteLevelSplitter:
    """Splits a text into the words of a byte-level tokenizer, without running it."""

    def __init__(
        self, tokenizer: Tokenizer, definition: dict[str, Any], word_regex: str
    ) -> None:
        """`definition` is the tokenizer's `tokenizer.json`, parsed."""
        self._word_regex = re.compile(word_regex, re.ASCII)
        self._normalizer = tokenizer.normalizer
        self._vocab = definition["model"]["vocab"]
        self._ignore_merges = definition["model"]["ignore_merges"]
        added = [re.escape(token["content"]) for token in definition["added_tokens"]]
        self._added_token_regex = re.compile("|".join(added) or _MATCHES_NOTHING)
        self._token_by_byte = np.array(
            [self._vocab.get(symbol, _NOT_IN_VOCAB) for symbol in _byte_symbols()]
        )

    def split(self, text: str) -> SplitText | None:
        """Splits a text, or returns None if it needs the full tokenizer."""
        if self._added_token_regex.search(text):
            return None
        if self._normalizer and self._normalizer.normalize_str(text) != text:
            return None
        data = np.frombuffer(text.encode(), np.uint8)
        tokens = self._token_by_byte.take(data)
        if (tokens == _NOT_IN_VOCAB).any():
            return None
        stand_ins = text if text.isascii() else _to_stand_ins(text)
        if _NO_STAND_IN in stand_ins:
            return None

        word_offsets = self._word_offsets(stand_ins, data)
        starts_word = np.zeros(len(data), np.bool_)
        starts_word[word_offsets] = True
        split = SplitText(tokens, starts_word)
        if self._ignore_merges:
            return self._join_vocabulary_words(split, data, word_offsets)
        return split

    def _word_offsets(self, stand_ins: str, data: NDArray[np.uint8]) -> Integers:
        """Returns where each word starts in `data`, which is the text as UTF-8."""
        words = self._word_regex.findall(stand_ins)
        word_lengths = np.fromiter(map(len, words), np.int64, len(words))
        first_characters = word_lengths.cumsum() - word_lengths
        # In UTF-8, every byte of a character but the first begins with the bits 10.
        starts_character = (data & 0b1100_0000) != 0b1000_0000
        character_offsets = starts_character.nonzero()[0]
        return character_offsets[first_characters]

    def _join_vocabulary_words(
        self, split: SplitText, data: NDArray[np.uint8], word_offsets: Integers
    ) -> SplitText:
        """Replaces the bytes of each word that is in the vocabulary with its token.

        That is how the merge loop recognizes the words that `ignore_merges` covers.
        """
        symbols = data.tobytes().decode("latin-1").translate(_byte_symbols())
        bounds = pairwise([*word_offsets.tolist(), len(data)])
        words = [symbols[start:end] for start, end in bounds]
        word_tokens = np.array(
            [self._vocab.get(word, _NOT_IN_VOCAB) for word in words], np.int64
        )

        word_by_byte = split.starts_word.cumsum() - 1
        word_token_by_byte = word_tokens[word_by_byte]
        stays_a_byte = word_token_by_byte == _NOT_IN_VOCAB
        tokens = np.where(stays_a_byte, split.tokens, word_token_by_byte)
        # A word's token takes the place of its first byte, and its other bytes go.
        kept = split.starts_word | stays_a_byte
        return SplitText(tokens[kept], split.starts_word[kept])


def make_byte_level_splitter(
    tokenizer: Tokenizer, definition: dict[str, Any]
) -> ByteLevelSplitter | None:
    """Returns the fast path for a tokenizer, or None if it is not of a known kind."""
    model = definition["model"]
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return None
    if definition["normalizer"] not in (None, {"type": "NFC"}):
        return None
    word_regex = _ascii_word_regex(definition["pre_tokenizer"])
    if word_regex is None:
        return None
    # The table is built now, so that forked workers inherit it.
    _stand_in_table()
    return ByteLevelSplitter(tokenizer, definition, word_regex)


def _ascii_word_regex(pre_tokenizer: dict[str, Any] | None) -> str | None:
    """Returns a regex that splits ASCII as the pre-tokenizer does, if one is known."""
    if not pre_tokenizer:
        return None
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    match steps:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return _GPT2
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]:
            return _GPT2_WITH_LONE_DIGITS
        case [
            {
                "type": "Split",
                "pattern": {"Regex": regex},
                "behavior": "Isolated",
                "invert": False,
            },
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if regex in (_LLAMA3, _QWEN):
            return _with_ascii_classes(regex)
        case _:
            return None


def _with_ascii_classes(regex: str) -> str:
    """Rewrites the Unicode classes in Llama 3's or Qwen's regex, which `re` lacks."""
    regex = regex.replace(r"\p{L}+", "[A-Za-z]+")
    # The letter classes that remain are inside brackets already.
    regex = regex.replace(r"\p{L}", "A-Za-z")
    return regex.replace(r"\p{N}", r"\d")


def _to_stand_ins(text: str) -> str:
    """Replaces each non-ASCII character of a text with its stand-in."""
    code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    stand_ins = _stand_in_table().take(code_points, mode="clip")
    return stand_ins.tobytes().decode("latin-1")


@cache
def _stand_in_table() -> NDArray[np.uint8]:
    """Returns the stand-in for each code point."""
    characters = "".join(map(chr, range(_TABLE_LENGTH)))
    # Surrogates are not valid text, so the library would refuse them.
    characters = re.sub("[\ud800-\udfff]", _STAND_IN_FOR_OTHERS, characters)

    table = np.full(_TABLE_LENGTH, ord(_STAND_IN_FOR_OTHERS), np.uint8)
    for class_regex, stand_in in _STAND_IN_BY_CLASS.items():
        keep_matches = Split(Regex(class_regex), "removed", invert=True)
        for _, (start, end) in keep_matches.pre_tokenize_str(characters):
            table[start:end] = ord(stand_in)
    # An ASCII character stands for itself.
    table[:128] = np.arange(128)
    # A regex that ignores case takes the long s for an s.
    table[ord("ſ")] = ord("S")
    return table


@cache
def _byte_symbols() -> str:
    """Returns the 256 characters that spell bytes in a vocabulary, in byte order.

    A printable byte is spelt as itself. The rest take the characters past 255 in turn.
    """
    alphabet = set(ByteLevel.alphabet())
    substitutes = sorted(symbol for symbol in alphabet if ord(symbol) > 255)
    symbols = []
    for byte in range(256):
        if chr(byte) in alphabet:
            symbols.append(chr(byte))
        else:
            symbols.append(substitutes.pop(0))
    return "".join(symbols)
