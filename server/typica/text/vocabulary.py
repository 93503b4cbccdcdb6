"""Looks up the bytes and the text that each token stands for."""

import codecs
import re
from collections.abc import Container, Iterable, Sequence
from functools import cache, lru_cache

from tokenizers.decoders import Decoder
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

# A byte-level vocabulary spells each byte as a printable character, its symbol.
_BYTE_BY_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
# SentencePiece vocabularies have a token of this form for each byte.
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x(?P<hex>[0-9A-F]{2})>")
# Tokenizers treat the start of a text specially, so we put this before what we look up.
_LEADING_TEXT = "a"


def decode_whole_characters(data: bytes) -> tuple[str, bytes]:
    """Decodes UTF-8, and also returns the last bytes if they may start a character."""
    text, used_length = codecs.utf_8_decode(data, "replace", False)
    return text, data[used_length:]


def _escaped_bytes(data: bytes) -> str:
    r"""Writes bytes as OpenAI's API does, for example `bytes:\xe4\xb8`."""
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _is_byte_level(decoder: Decoder | None) -> bool:
    """Says whether a decoder reads the characters of a token as symbols for bytes."""
    # "Ã" and "©" are the symbols for the two bytes of "é".
    return decoder is not None and decoder.decode(["Ã©"]) == "é"


def _byte_level_bytes(piece: str) -> bytes:
    """Returns the bytes that a token of a byte-level vocabulary stands for."""
    try:
        return bytes(_BYTE_BY_SYMBOL[symbol] for symbol in piece)
    except KeyError:
        # The token is not spelt in symbols, and the decoder takes it as plain text.
        return piece.encode()


class Vocabulary:
    """Converts single tokens to bytes and text, whatever the kind of tokenizer.

    A token's *piece* is its spelling in the vocabulary, such as "Ġthe" or "▁the" for
    " the". `bytes_of`, `text_of` and `last_token_of` are cached forms of the methods
    that have those names with an underscore.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added_tokens = self._backend.get_added_tokens_decoder()
        self._is_byte_level = _is_byte_level(self._backend.decoder)

        self.added_ids: dict[str, int] = {}
        special_ids = set(tokenizer.all_special_ids)
        for token, added in self._added_tokens.items():
            self.added_ids[added.content] = token
            if added.special:
                special_ids.add(token)
        self.special_ids = frozenset(special_ids)

        self.bytes_of = cache(self._bytes_of)
        # With this cache, the many top logprobs of a reply also share their strings.
        self.text_of = cache(self._text_of)
        self.last_token_of = lru_cache(4096)(self._last_token_of)

    def _bytes_of(self, token: int) -> bytes:
        """Returns a token's bytes as they read within a text, leading space included.

        A model may have more ids than its tokenizer, and those have no bytes.
        """
        piece = self._backend.id_to_token(token) or ""
        if self._is_byte_level:
            if token in self._added_tokens:
                return piece.encode()
            return _byte_level_bytes(piece)

        byte_fallback = _BYTE_FALLBACK_TOKEN.fullmatch(piece)
        if byte_fallback:
            return bytes.fromhex(byte_fallback["hex"])
        decoder = self._backend.decoder
        if decoder is None:
            return piece.encode()
        # A decoder would trim the space of a piece that came first.
        text = decoder.decode([_LEADING_TEXT, piece])
        return text[len(_LEADING_TEXT) :].encode()

    def _text_of(self, token: int) -> str:
        """Returns a token's text, or its escaped bytes if they are not valid UTF-8."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return _escaped_bytes(data)

    def unique_name_of(self, token: int, taken: Container[str]) -> str:
        """Returns a name for a token whose text is `taken` by another token.

        For example, SentencePiece's byte `<0x41>` and its piece `A` have the same text.
        """
        data = self.bytes_of(token)
        name = _escaped_bytes(data)
        if data and name not in taken:
            return name
        return f"token_id:{token}"

    def texts_of(self, tokens: Iterable[int]) -> list[str]:
        """Returns the text that each token of a sequence adds.

        A character that spans several tokens belongs to the one that completes it.
        """
        texts = []
        unfinished = b""
        for token in tokens:
            data = unfinished + self.bytes_of(token)
            text, unfinished = decode_whole_characters(data)
            texts.append(text)
        return texts

    def offsets_in(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Returns where each of the tokens of `text` starts in it.

        What the tokenizer added, such as BOS or a leading space, takes no room.
        """
        offsets = []
        offset = 0
        for token, token_text in zip(tokens, self.texts_of(tokens), strict=True):
            offsets.append(offset)
            if text.startswith(token_text, offset):
                offset += len(token_text)
            elif token not in self.special_ids:
                # The tokenizer put a space before this token, or normalized its text.
                length = len(token_text.removeprefix(" "))
                offset = min(len(text), offset + length)
        return offsets

    def _last_token_of(self, text: str) -> int:
        """Returns the last token of `text` when it stands in running prose."""
        encoding = self._backend.encode(_LEADING_TEXT + text, add_special_tokens=False)
        return encoding.ids[-1]

    def decode(self, tokens: Sequence[int]) -> str:
        """Decodes tokens as the tokenizer does, with the special tokens kept."""
        return self._backend.decode(list(tokens), skip_special_tokens=False)
