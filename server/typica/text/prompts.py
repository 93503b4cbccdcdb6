"""Tokenizes prompts: once in the ordinary way, and then with dropout for each choice."""

from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from typica.errors import RequestError
from typica.text.bos import template_starts_with_bos

if TYPE_CHECKING:
    from typica.bpe_dropout.encoder import BPEDropout

_PIECE_LENGTH = 2**16  # characters that are counted at a time


class TooManyTokens(Exception):
    def __init__(self, count: int, *, is_exact: bool = True) -> None:
        self.size = f"{count} tokens" if is_exact else f"over {count} tokens"


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    words: list[int | None] | None = (
        None  # dropout merges within a word, and leaves None alone
    )
    text: str | None = None


class PromptEncoder:
    """Safe to call from several threads. Long texts release the interpreter while they are tokenized."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, chat_template: str | None = None
    ) -> None:
        """`chat_template` is the operator's. It tells of BOS where the model has no template."""
        self._tokenizer = tokenizer
        template = None if tokenizer.chat_template else chat_template
        self._needs_bos = template_starts_with_bos(tokenizer, template)

    def encoding(
        self, text: str, limit: int, *, add_special_tokens: bool = False
    ) -> Encoding:
        """Refuses a text far over `limit` after a look at its start: tokenizing takes 200 bytes a token."""
        encode = self._tokenizer.backend_tokenizer.encode_batch
        if (
            len(text) > _PIECE_LENGTH and len(text.encode()) > limit
        ):  # a token takes a byte at least
            count = 0
            for start in range(0, len(text), _PIECE_LENGTH):
                # Each cut may split a word into more tokens than it has when whole.
                count += (
                    len(
                        encode(
                            [text[start : start + _PIECE_LENGTH]],
                            add_special_tokens=False,
                        )[0]
                    )
                    - 64
                )
                if count > limit:
                    raise TooManyTokens(count, is_exact=False)
        return encode([text], add_special_tokens=add_special_tokens)[0]

    def encode(self, text: str, limit: int, *, add_special_tokens: bool) -> Encoded:
        encoding = self.encoding(text, limit, add_special_tokens=add_special_tokens)
        ids, words = encoding.ids, encoding.word_ids
        bos = self._tokenizer.bos_token_id
        if ids[:2] == [bos, bos] and words[0] is None:  # the text brought its own
            ids, words = ids[1:], words[1:]
        if (
            ids[-1:] == [self._tokenizer.eos_token_id]
            and encoding.sequence_ids[-1] is None
            and text
        ):
            # A tokenizer that was saved for training ends each text, and a prompt is to go on.
            ids = ids[:-1]
            words = words[:-1]
        if add_special_tokens and self._needs_bos and ids[:1] != [bos]:
            ids = [bos, *ids]
            words = [None, *words]
        return Encoded(ids, words, text)

    def segment(
        self, prompt: Encoded, limit: int, dropout: float, seed: int
    ) -> "array[int]":
        """The tokens that are really run."""
        ids = prompt.ids
        if dropout and len(ids) <= limit:
            if prompt.words is None:
                raise RequestError(
                    "bpe_dropout needs a prompt as text: token ids are already segmented.",
                    "bpe_dropout",
                )
            ids = self._dropout.resegment(ids, dropout, words=prompt.words, seed=seed)
        if len(ids) > limit:
            raise TooManyTokens(len(ids))
        return array("i", ids)

    @cached_property
    def _dropout(self) -> "BPEDropout":
        from typica.bpe_dropout.encoder import (
            BPEDropout,  # Numba and the merge table cost those who use them
        )

        try:
            return BPEDropout(self._tokenizer)
        except ValueError as error:
            raise RequestError(str(error), "bpe_dropout") from None
