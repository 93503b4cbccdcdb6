"""The bytes of each token."""

import codecs
import re
from collections.abc import Container, Iterable, Sequence
from functools import cache, lru_cache

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def decode_whole_characters(data: bytes) -> tuple[str, bytes]:
    """The text, and the bytes at the end that may yet become a character."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    return text, data[used:]


def _spelt_in_bytes(data: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added = self._backend.get_added_tokens_decoder()
        self._is_byte_level = "ByteLevel" in str(self._backend.decoder)
        self.added_ids = {added.content: token for token, added in self._added.items()}
        self.special_ids = frozenset(
            {
                *tokenizer.all_special_ids,
                *(token for token, added in self._added.items() if added.special),
            }
        )
        self.bytes_of = cache(self._bytes_of)
        self.text_of = cache(
            self._text_of
        )  # so that a reply's many alternatives share their strings
        self.last_token_of = lru_cache(4096)(self._last_token_of)

    def _bytes_of(self, token: int) -> bytes:
        """As the token reads within a text, leading space included. Ids past the tokenizer's are empty."""
        piece = self._backend.id_to_token(token) or ""
        if self._is_byte_level:
            return (
                piece.encode()
                if token in self._added
                else bytes(_BYTE_OF[character] for character in piece)
            )
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self._backend.decoder is None:
            return piece.encode()
        return self._backend.decoder.decode(["a", piece])[
            1:
        ].encode()  # decoders trim the start of a text

    def _text_of(self, token: int) -> str:
        """A token alone. Part of a character is spelt as in OpenAI's API."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return _spelt_in_bytes(data)

    def other_name_of(self, token: int, taken: Container[str]) -> str:
        """Tells a token from one with the same text, such as SentencePiece's byte `<0x41>` and piece `A`."""
        data = self.bytes_of(token)
        name = _spelt_in_bytes(data)
        return name if data and name not in taken else f"token_id:{token}"

    def texts_of(self, tokens: Iterable[int]) -> list[str]:
        """What each token adds to the text. A character belongs to the token that completes it."""
        texts, unfinished = [], b""
        for token in tokens:
            text, unfinished = decode_whole_characters(
                unfinished + self.bytes_of(token)
            )
            texts.append(text)
        return texts

    def offsets_in(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Where each of the tokens of `text` starts in it. What the tokenizer added takes no room."""
        offsets, offset = [], 0
        for token, piece in zip(tokens, self.texts_of(tokens), strict=True):
            offsets.append(offset)
            if text.startswith(piece, offset):
                offset += len(piece)
            elif token not in self.special_ids:
                offset = min(len(text), offset + len(piece.removeprefix(" ")))
        return offsets

    def _last_token_of(self, text: str) -> int:
        """The token that ends `text` in running prose."""
        return self._backend.encode(f"a{text}", add_special_tokens=False).ids[-1]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=False)
