"""Keeps a tool call from repeating a key. A grammar can do that only for the keys that a schema lists."""

import json
from typing import Any, NamedTuple, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer

# A held call is one line of JSON that starts like this. Any other line is left alone.
_CALL_OPENING = b'{"name": "'
_ANY_OTHER_TEXT = -1


class _Scan(NamedTuple):
    """How far a line of a reply has been read."""

    matched: int = _ANY_OTHER_TEXT  # how many bytes of the call's opening
    containers: tuple[
        frozenset[str] | None, ...
    ] = ()  # the keys of each open object; None for an array
    expects_key: bool = False
    in_string: bool = False
    is_escaped: bool = False
    key: bytes = b""
    has_repeated: bool = False


def _advance(scan: _Scan, data: bytes) -> _Scan:
    for byte in data:
        character = bytes([byte])
        if character == b"\n":
            scan = _Scan(matched=0, has_repeated=scan.has_repeated)
        elif scan.containers:
            scan = (
                _within_string(scan, character)
                if scan.in_string
                else _between_strings(scan, character)
            )
        elif scan.matched != _ANY_OTHER_TEXT:
            scan = _within_opening(scan, character)
    return scan


def _within_opening(scan: _Scan, character: bytes) -> _Scan:
    if not _CALL_OPENING.startswith(character, scan.matched):
        return scan._replace(matched=_ANY_OTHER_TEXT)
    if scan.matched + 1 < len(_CALL_OPENING):
        return scan._replace(matched=scan.matched + 1)
    return scan._replace(
        matched=_ANY_OTHER_TEXT, containers=(frozenset(),), in_string=True
    )


def _between_strings(scan: _Scan, character: bytes) -> _Scan:
    match character:
        case b'"':
            return scan._replace(in_string=True, key=b"")
        case b"{":
            return scan._replace(
                containers=(*scan.containers, frozenset()), expects_key=True
            )
        case b"[":
            return scan._replace(containers=(*scan.containers, None), expects_key=False)
        case b"}" | b"]":
            return scan._replace(containers=scan.containers[:-1], expects_key=False)
        case b",":
            return scan._replace(expects_key=scan.containers[-1] is not None)
    return scan


def _within_string(scan: _Scan, character: bytes) -> _Scan:
    if scan.is_escaped or character != b'"':
        key = scan.key + character if scan.expects_key else b""
        return scan._replace(
            key=key, is_escaped=character == b"\\" and not scan.is_escaped
        )
    *outer, keys = scan.containers
    if not scan.expects_key or keys is None:
        return scan._replace(in_string=False)
    name = _decode(scan.key)
    return _Scan(
        containers=(*outer, keys | {name}),
        has_repeated=scan.has_repeated or name in keys,
    )


def _decode(key: bytes) -> str:
    try:
        return json.loads(b'"' + key + b'"')
    except ValueError:  # free text that only starts like a call
        return key.decode(errors="replace")


class QuotingTokens:
    """The tokens that can close a key, with their bytes."""

    def __init__(self, trie: LLTokenizer) -> None:
        self.trie = trie
        spellings = (
            (token, trie.decode_bytes([token])) for token in range(trie.vocab_size)
        )
        self.bytes_of = {token: data for token, data in spellings if b'"' in data}
        self.with_a_quote = np.array(list(self.bytes_of), np.int64)
        several = [
            token for token, data in self.bytes_of.items() if data.count(b'"') > 1
        ]
        self.with_two_quotes = np.array(several, np.int64)


class UniqueKeyMatcher:
    """An `LLMatcher` whose masks also leave out each token that would close a key for the second time."""

    def __init__(self, matcher: LLMatcher, tokens: QuotingTokens) -> None:
        self._matcher = matcher
        self._tokens = tokens
        self._scans = [_Scan()]  # one more for each token, to roll back to

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matcher, name)

    def deep_copy(self) -> Self:
        copy = type(self)(self._matcher.deep_copy(), self._tokens)
        copy._scans = self._scans.copy()
        return copy

    def consume_token(self, token: int) -> bool:
        return self.consume_tokens([token])

    def consume_tokens(self, tokens: list[int]) -> bool:
        for token in tokens:
            scan = _advance(self._scans[-1], self._tokens.trie.decode_bytes([token]))
            self._scans.append(scan._replace(has_repeated=False))
        return self._matcher.consume_tokens(tokens)

    def rollback(self, tokens: int) -> bool:
        del self._scans[max(1, len(self._scans) - tokens) :]
        return self._matcher.rollback(tokens)

    def compute_bitmask(self) -> bytes:
        bitmask = self._matcher.compute_bitmask()
        scan = self._scans[-1]
        if not any(scan.containers):
            return bitmask
        is_in_key = scan.in_string and scan.expects_key
        candidates = (
            self._tokens.with_a_quote if is_in_key else self._tokens.with_two_quotes
        )
        mask = np.frombuffer(bitmask, np.uint8).copy()
        is_allowed = (mask[candidates // 8] >> (candidates % 8)) & 1 == 1
        for token in candidates[is_allowed].tolist():
            if _advance(scan, self._tokens.bytes_of[token]).has_repeated:
                mask[token // 8] ^= 1 << (token % 8)
        # Where a key's pattern leaves no other way on, the reply is still JSON that fits the schema.
        return mask.tobytes() if mask.any() else bitmask
