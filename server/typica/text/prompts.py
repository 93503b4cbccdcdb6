"""Tokenizes a prompt once as usual, and then with BPE-dropout for each choice."""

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

# The tokens of a long text are first counted in chunks of this many characters.
_CHUNK_LENGTH = 2**16
# A chunk's edge may cut a word into more tokens than the word has when it is whole.
# This many tokens of each chunk go uncounted, so that a text that fits is not refused.
_CHUNK_MARGIN = 64


class TooManyTokens(Exception):
    """A text has more tokens than its limit. `size` says how many, for a message."""

    def __init__(self, count: int, *, is_exact: bool = True) -> None:
        self.size = f"{count} tokens" if is_exact else f"over {count} tokens"


@dataclass(frozen=True)
class TokenizedPrompt:
    """Holds a prompt's ordinary tokenization, before any BPE-dropout."""

    ids: list[int]
    # Each token's word id. Dropout merges within a word, and leaves alone a token whose
    # word is None. A prompt that came as token ids has neither words nor text.
    words: list[int | None] | None = None
    text: str | None = None


class PromptEncoder:
    """Tokenizes prompts, and sees to their BOS and EOS tokens.

    It is safe to call from several threads, and releases the GIL while it tokenizes.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, chat_template: str | None = None
    ) -> None:
        """`chat_template` is the operator's template, if there is one.

        It decides whether prompts need BOS only if the model has no template itself.
        """
        self._tokenizer = tokenizer
        template = None if tokenizer.chat_template else chat_template
        self._needs_bos = template_starts_with_bos(tokenizer, template)

    def encoding(
        self, text: str, limit: int, *, add_special_tokens: bool = False
    ) -> Encoding:
        """Returns the tokenizer's own encoding of a text, with nothing corrected.

        A text far over `limit` tokens is refused after a look at its start, because an
        encoding takes 200 bytes of memory for each token.
        """
        # A token takes at least a byte, so a text with no more bytes than that fits.
        if len(text) > _CHUNK_LENGTH and len(text.encode()) > limit:
            self._refuse_if_far_too_long(text, limit)
        return self._tokenize(text, add_special_tokens=add_special_tokens)

    def encode(
        self, text: str, limit: int, *, add_special_tokens: bool
    ) -> TokenizedPrompt:
        """Tokenizes a plain prompt, adding no second BOS and no closing EOS."""
        encoding = self.encoding(text, limit, add_special_tokens=add_special_tokens)
        ids = encoding.ids
        words = encoding.word_ids
        bos = self._tokenizer.bos_token_id
        eos = self._tokenizer.eos_token_id

        if ids[:2] == [bos, bos] and words[0] is None:
            # The tokenizer added a BOS to a text that brought its own.
            ids = ids[1:]
            words = words[1:]

        ends_with_added_eos = ids[-1:] == [eos] and encoding.sequence_ids[-1] is None
        if text and ends_with_added_eos:
            # A tokenizer saved for training ends each text, but a prompt is to go on.
            ids = ids[:-1]
            words = words[:-1]

        if add_special_tokens and self._needs_bos and ids[:1] != [bos]:
            ids = [bos, *ids]
            words = [None, *words]
        return TokenizedPrompt(ids, words, text)

    def segment(
        self, prompt: TokenizedPrompt, limit: int, dropout: float, seed: int
    ) -> "array[int]":
        """Returns the tokens that the model is to run, after any BPE-dropout.

        Raises `TooManyTokens` if there are more than `limit`.
        """
        ids = prompt.ids
        if dropout and len(ids) <= limit:
            if prompt.words is None:
                raise RequestError(
                    "bpe_dropout needs a prompt as text: "
                    "token ids are already segmented.",
                    "bpe_dropout",
                )
            ids = self._dropout.resegment(ids, dropout, words=prompt.words, seed=seed)
        if len(ids) > limit:
            raise TooManyTokens(len(ids))
        return array("i", ids)

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> Encoding:
        # `encode_batch` releases the GIL, which `encode` does not.
        backend = self._tokenizer.backend_tokenizer
        return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _refuse_if_far_too_long(self, text: str, limit: int) -> None:
        """Counts a text's tokens by the chunk, and raises once they pass `limit`."""
        count = 0
        for start in range(0, len(text), _CHUNK_LENGTH):
            chunk = text[start : start + _CHUNK_LENGTH]
            chunk_count = len(self._tokenize(chunk, add_special_tokens=False))
            count += chunk_count - _CHUNK_MARGIN
            if count > limit:
                raise TooManyTokens(count, is_exact=False)

    @cached_property
    def _dropout(self) -> "BPEDropout":
        # Numba and the merge table are slow to load, so they wait for their first use.
        from typica.bpe_dropout.encoder import BPEDropout

        try:
            return BPEDropout(self._tokenizer)
        except ValueError as error:
            raise RequestError(str(error), "bpe_dropout") from None
