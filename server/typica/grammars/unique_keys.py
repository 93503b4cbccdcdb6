"""Keeps a tool call from repeating a key of a JSON object.

A grammar can do that only for the keys that a schema lists. For the others, this module
scans the reply as it grows, and masks each token that would complete a repeated key.
"""

import json
from typing import Any, NamedTuple, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer

# A constrained call is one line of JSON that starts like this. Other lines are ignored.
_CALL_OPENING = b'{"name": "'


class _ScanState(NamedTuple):
    """What is known about the current line of a reply, after some of its bytes."""

    opening_bytes: int | None = None
    """How much of `_CALL_OPENING` the line has matched, or None if that is settled."""
    containers: tuple[frozenset[str] | None, ...] = ()
    """The keys so far of each open object, outermost first. An array has None."""
    expects_key: bool = False
    in_string: bool = False
    is_escaped: bool = False
    key: bytes = b""
    """The bytes so far of the key that is being written."""
    has_repeated: bool = False


def _scan(state: _ScanState, data: bytes) -> _ScanState:
    """Returns the state after these further bytes."""
    for byte in data:
        character = bytes([byte])
        if character == b"\n":
            state = _ScanState(opening_bytes=0, has_repeated=state.has_repeated)
        elif not state.containers:
            state = _scan_outside_call(state, character)
        elif state.in_string:
            state = _scan_in_string(state, character)
        else:
            state = _scan_between_strings(state, character)
    return state


def _scan_outside_call(state: _ScanState, character: bytes) -> _ScanState:
    if state.opening_bytes is None:
        return state
    if not _CALL_OPENING.startswith(character, state.opening_bytes):
        return state._replace(opening_bytes=None)
    matched = state.opening_bytes + 1
    if matched < len(_CALL_OPENING):
        return state._replace(opening_bytes=matched)
    # The opening ends inside the call's object, in the string that names the tool.
    return state._replace(opening_bytes=None, containers=(frozenset(),), in_string=True)


def _scan_between_strings(state: _ScanState, character: bytes) -> _ScanState:
    containers = state.containers
    match character:
        case b'"':
            return state._replace(in_string=True, key=b"")
        case b"{":
            containers += (frozenset(),)
            return state._replace(containers=containers, expects_key=True)
        case b"[":
            containers += (None,)
            return state._replace(containers=containers, expects_key=False)
        case b"}" | b"]":
            return state._replace(containers=containers[:-1], expects_key=False)
        case b",":
            is_in_object = containers[-1] is not None
            return state._replace(expects_key=is_in_object)
    return state


def _scan_in_string(state: _ScanState, character: bytes) -> _ScanState:
    ends_string = character == b'"' and not state.is_escaped
    if not ends_string:
        key = state.key + character if state.expects_key else b""
        starts_escape = character == b"\\" and not state.is_escaped
        return state._replace(key=key, is_escaped=starts_escape)
    *outer_containers, keys = state.containers
    if not state.expects_key or keys is None:
        return state._replace(in_string=False)
    name = _decode_key(state.key)
    return _ScanState(
        containers=(*outer_containers, keys | {name}),
        has_repeated=state.has_repeated or name in keys,
    )


def _decode_key(key: bytes) -> str:
    try:
        return json.loads(b'"' + key + b'"')
    except ValueError:  # This is free text that only starts like a call.
        return key.decode(errors="replace")


class QuoteTokens:
    """The tokens that contain a quotation mark, and so can complete a key."""

    def __init__(self, trie: LLTokenizer) -> None:
        self.trie = trie
        self.bytes_of: dict[int, bytes] = {}
        with_two_quotes = []
        for token in range(trie.vocab_size):
            data = trie.decode_bytes([token])
            quotes = data.count(b'"')
            if quotes >= 1:
                self.bytes_of[token] = data
            if quotes >= 2:
                with_two_quotes.append(token)
        self.with_a_quote = np.array(list(self.bytes_of), np.int64)
        self.with_two_quotes = np.array(with_two_quotes, np.int64)


class UniqueKeyMatcher:
    """Wraps an `LLMatcher`, and also masks the tokens that would repeat a key."""

    def __init__(self, matcher: LLMatcher, tokens: QuoteTokens) -> None:
        self._matcher = matcher
        self._tokens = tokens
        # The state after every token is kept, so that any can be rolled back.
        self._states = [_ScanState()]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matcher, name)

    def deep_copy(self) -> Self:
        copy = type(self)(self._matcher.deep_copy(), self._tokens)
        copy._states = self._states.copy()
        return copy

    def consume_token(self, token: int) -> bool:
        return self.consume_tokens([token])

    def consume_tokens(self, tokens: list[int]) -> bool:
        for token in tokens:
            data = self._tokens.trie.decode_bytes([token])
            state = _scan(self._states[-1], data)
            # A repeat that could not be avoided must not count against later tokens.
            self._states.append(state._replace(has_repeated=False))
        return self._matcher.consume_tokens(tokens)

    def rollback(self, tokens: int) -> bool:
        states_kept = max(1, len(self._states) - tokens)
        del self._states[states_kept:]
        return self._matcher.rollback(tokens)

    def compute_bitmask(self) -> bytes:
        bitmask = self._matcher.compute_bitmask()
        state = self._states[-1]
        has_keys = any(state.containers)
        if not has_keys:
            return bitmask
        if state.in_string and state.expects_key:
            candidates = self._tokens.with_a_quote
        else:
            # From here, a token must both open and close a key to complete one.
            candidates = self._tokens.with_two_quotes
        mask = np.frombuffer(bitmask, np.uint8).copy()
        bits = (mask[candidates // 8] >> (candidates % 8)) & 1
        for token in candidates[bits == 1].tolist():
            if _scan(state, self._tokens.bytes_of[token]).has_repeated:
                byte, bit = divmod(token, 8)
                mask[byte] ^= 1 << bit
        if not mask.any():
            # The pattern for the keys leaves no way on but a repeat. With one, the
            # reply is still JSON that fits the schema.
            return bitmask
        return mask.tobytes()
