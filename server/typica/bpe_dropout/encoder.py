"""BPE-dropout for any BPE tokenizer: the paper's algorithm, with a seed and no shared state."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE

from typica.bpe_dropout.byte_words import byte_words
from typica.bpe_dropout.merge_loop import drop_merges
from typica.bpe_dropout.merge_table import Flags, Integers, read_merge_table
from typica.bpe_dropout.unsplit_spaces import unsplit_spaces

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class BPEDropout:
    """Draws other segmentations of a text from a BPE tokenizer's own merge table.

    The tokenizer is copied, never changed. An instance can be pickled and shared between threads.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase | Tokenizer") -> None:
        backend = _bpe_backend(tokenizer)
        self.__setstate__((backend.to_str(), backend.encode_special_tokens))

    def __getstate__(self) -> tuple[str, bool]:
        # A pickled `Tokenizer` would forget whether it splits special tokens.
        return self._tokenizer.to_str(), self._tokenizer.encode_special_tokens

    def __setstate__(self, state: tuple[str, bool]) -> None:
        serialized, split_special_tokens = state
        self._tokenizer = tokenizer = Tokenizer.from_str(serialized)
        tokenizer.encode_special_tokens = split_special_tokens
        tokenizer.model.dropout = None
        tokenizer.no_truncation()
        tokenizer.no_padding()

        definition = json.loads(serialized)
        id_count = (
            max(tokenizer.get_vocab().values(), default=-1) + 1
        )  # ids may have gaps
        self._table = read_merge_table(definition["model"], id_count)
        self._is_added = np.zeros(id_count, np.bool_)
        self._is_added[list(tokenizer.get_added_tokens_decoder())] = True
        self._opening, self._closing = _special_tokens_around_text(tokenizer)
        self._byte_words = byte_words(tokenizer, definition)
        self._unsplit_spaces = unsplit_spaces(tokenizer, id_count)

    def encode(
        self,
        text: str,
        p: float,
        *,
        seed: int | None = None,
        sample: int = 0,
        add_special_tokens: bool = True,
    ) -> list[int]:
        """The ids of `text` when each merge is dropped with probability `p`.

        A `seed` makes the result repeatable, and each `sample` under it is an independent draw. Text
        added at the end leaves the segmentation of the earlier words as it was.
        """
        if p > 0 and self._byte_words and (split := self._byte_words.split(text)):
            tokens, starts = split
            ids = self._drop(tokens, starts, np.zeros_like(starts), p, seed, sample)
        else:
            ordinary = self._tokenizer.encode(text, add_special_tokens=False)
            ids = self.resegment(
                ordinary.ids, p, words=ordinary.word_ids, seed=seed, sample=sample
            )
        return self._opening + ids + self._closing if add_special_tokens else ids

    def resegment(
        self,
        ids: Sequence[int],
        p: float,
        *,
        words: Sequence[int | None],
        seed: int | None = None,
        sample: int = 0,
        fixed: Sequence[bool] | None = None,
    ) -> list[int]:
        """What `encode` gives, for a text whose ordinary encoding is already at hand.

        `words` is that encoding's `word_ids`: merges stop where the number changes. Added tokens,
        tokens whose word is None and tokens marked in `fixed` stay as they are.
        """
        if len(words) != len(ids) or (fixed is not None and len(fixed) != len(ids)):
            raise ValueError("`words` and `fixed` must have one entry for each token.")
        tokens = np.array(ids, np.int64)
        if ((tokens < 0) | (tokens >= len(self._is_added))).any():
            raise ValueError("A token id is outside the tokenizer's vocabulary.")

        numbers = np.array(words, np.float64)  # None becomes NaN
        starts = np.ones(len(tokens), np.bool_)
        starts[1:] = numbers[1:] != numbers[:-1]
        if self._unsplit_spaces:
            starts[1:] |= self._unsplit_spaces.between(tokens[:-1], tokens[1:])
        whole = self._is_added[tokens] | np.isnan(numbers)
        if fixed is not None:
            whole |= np.array(fixed, np.bool_)
        return self._drop(tokens, starts, whole, p, seed, sample)

    def _drop(
        self,
        tokens: Integers,
        starts: Flags,
        fixed: Flags,
        p: float,
        seed: int | None,
        sample: int,
    ) -> list[int]:
        if not 0 <= p <= 1:
            raise ValueError(
                f"The dropout probability must be between 0 and 1, not {p}."
            )
        if p == 0:
            return tokens.tolist()
        return drop_merges(
            self._table, tokens, starts, fixed, float(p), _random_key(seed, sample)
        ).tolist()


def _bpe_backend(tokenizer: "PreTrainedTokenizerBase | Tokenizer") -> Tokenizer:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        kind = type(backend).__name__
        raise ValueError(
            f"BPE-dropout needs a tokenizer built on the `tokenizers` library, not a {kind}."
        )
    if not isinstance(backend.model, BPE):
        kind = type(backend.model).__name__
        raise ValueError(f"BPE-dropout needs a BPE tokenizer, and this one is {kind}.")
    return backend


def _special_tokens_around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the post-processor puts before and after a text, found by handing it a placeholder."""
    placeholder = 2**32 - 1
    text = tokenizer.encode("", add_special_tokens=False)
    text.pad(1, pad_id=placeholder)
    ids = tokenizer.post_process(text).ids
    position = ids.index(placeholder)
    return ids[:position], ids[position + 1 :]


def _random_key(seed: int | None, sample: int) -> np.uint64:
    # Without a seed we ask the system: a generator's state would be copied into forked data loaders.
    source = os.urandom(16) if seed is None else f"{seed:d} {sample:d}".encode()
    return np.uint64(int.from_bytes(hashlib.blake2b(source, digest_size=8).digest()))
