"""Applies BPE-dropout to any BPE tokenizer, with a seed and no shared state."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE

from typica.bpe_dropout.byte_level_splitter import make_byte_level_splitter
from typica.bpe_dropout.merge_loop import drop_merges
from typica.bpe_dropout.merge_table import Flags, Integers, read_merge_table
from typica.bpe_dropout.space_splitter import make_space_splitter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class BPEDropout:
    """Draws other segmentations of a text from a BPE tokenizer's own merge table.

    The tokenizer is copied, never changed. An instance can be pickled, and can be
    shared between threads.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase | Tokenizer") -> None:
        backend = _bpe_backend(tokenizer)
        self._load(backend.to_str(), backend.encode_special_tokens)

    def __getstate__(self) -> tuple[str, bool]:
        # A pickled `Tokenizer` would forget whether it splits special tokens.
        return self._tokenizer.to_str(), self._tokenizer.encode_special_tokens

    def __setstate__(self, state: tuple[str, bool]) -> None:
        tokenizer_json, split_special_tokens = state
        self._load(tokenizer_json, split_special_tokens)

    def _load(self, tokenizer_json: str, split_special_tokens: bool) -> None:
        """Makes a private copy of the tokenizer, and builds the tables from it."""
        tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.encode_special_tokens = split_special_tokens
        tokenizer.model.dropout = None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer

        definition = json.loads(tokenizer_json)
        # The ids may have gaps, so the size of the vocabulary would not do.
        id_count = max(tokenizer.get_vocab().values(), default=-1) + 1
        self._table = read_merge_table(definition["model"], id_count)
        self._is_added = np.zeros(id_count, np.bool_)
        self._is_added[list(tokenizer.get_added_tokens_decoder())] = True
        self._prefix_ids, self._suffix_ids = _special_tokens_around_text(tokenizer)
        self._byte_level_splitter = make_byte_level_splitter(tokenizer, definition)
        self._space_splitter = make_space_splitter(tokenizer, id_count)

    def encode(
        self,
        text: str,
        p: float,
        *,
        seed: int | None = None,
        sample: int = 0,
        add_special_tokens: bool = True,
    ) -> list[int]:
        """Returns the ids of `text` when each merge is dropped with probability `p`.

        A `seed` makes the result repeatable, and each `sample` under it is an
        independent draw. Text added at the end leaves the segmentation of the earlier
        words as it was.
        """
        split = None
        if p > 0 and self._byte_level_splitter:
            split = self._byte_level_splitter.split(text)

        if split is None:
            ordinary = self._tokenizer.encode(text, add_special_tokens=False)
            ids = self.resegment(
                ordinary.ids, p, words=ordinary.word_ids, seed=seed, sample=sample
            )
        else:
            is_fixed = np.zeros_like(split.starts_word)
            ids = self._drop_merges(
                split.tokens, split.starts_word, is_fixed, p, seed, sample
            )

        if add_special_tokens:
            return self._prefix_ids + ids + self._suffix_ids
        return ids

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
        """Returns what `encode` would, given the text's ordinary encoding as `ids`.

        `words` is that encoding's `word_ids`: merges stop where the number changes.
        Added tokens, tokens whose word is None and tokens marked in `fixed` stay as
        they are.
        """
        if len(words) != len(ids) or (fixed is not None and len(fixed) != len(ids)):
            raise ValueError("`words` and `fixed` must have one entry for each token.")
        tokens = np.array(ids, np.int64)
        is_unknown = (tokens < 0) | (tokens >= len(self._is_added))
        if is_unknown.any():
            raise ValueError("A token id is outside the tokenizer's vocabulary.")

        # As a float, None becomes NaN, which differs from every word id and itself.
        word_ids = np.array(words, np.float64)
        starts_word = np.ones(len(tokens), np.bool_)
        starts_word[1:] = word_ids[1:] != word_ids[:-1]
        if self._space_splitter:
            starts_word[1:] |= self._space_splitter.is_boundary(tokens[:-1], tokens[1:])

        is_fixed = self._is_added[tokens] | np.isnan(word_ids)
        if fixed is not None:
            is_fixed |= np.array(fixed, np.bool_)
        return self._drop_merges(tokens, starts_word, is_fixed, p, seed, sample)

    def _drop_merges(
        self,
        tokens: Integers,
        starts_word: Flags,
        is_fixed: Flags,
        p: float,
        seed: int | None,
        sample: int,
    ) -> list[int]:
        """Checks the probability, and runs the compiled merge loop if it is above 0."""
        if not 0 <= p <= 1:
            raise ValueError(
                f"The dropout probability must be between 0 and 1, not {p}."
            )
        if p == 0:
            return tokens.tolist()
        key = _random_key(seed, sample)
        ids = drop_merges(self._table, tokens, starts_word, is_fixed, float(p), key)
        return ids.tolist()


def _bpe_backend(tokenizer: "PreTrainedTokenizerBase | Tokenizer") -> Tokenizer:
    """Returns the `tokenizers` object behind a tokenizer, which must be BPE."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        kind = type(backend).__name__
        raise ValueError(
            "BPE-dropout needs a tokenizer built on the `tokenizers` library, "
            f"not a {kind}."
        )
    if not isinstance(backend.model, BPE):
        kind = type(backend.model).__name__
        raise ValueError(f"BPE-dropout needs a BPE tokenizer, and this one is {kind}.")
    return backend


def _special_tokens_around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the ids that the post-processor puts before a text, and those after."""
    # Padding an empty encoding gives a text of one id that no real token has.
    placeholder = 2**32 - 1
    encoding = tokenizer.encode("", add_special_tokens=False)
    encoding.pad(1, pad_id=placeholder)
    ids = tokenizer.post_process(encoding).ids
    position = ids.index(placeholder)
    return ids[:position], ids[position + 1 :]


def _random_key(seed: int | None, sample: int) -> np.uint64:
    """Returns the 64 bits from which the merge loop derives its random numbers."""
    # With no seed we ask the system: forked workers would copy a generator's state.
    entropy = os.urandom(16) if seed is None else f"{seed:d} {sample:d}".encode()
    digest = hashlib.blake2b(entropy, digest_size=8).digest()
    return np.uint64(int.from_bytes(digest))
