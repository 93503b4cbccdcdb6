"""Escapes the control tokens that a client types, so that they are tokenized as text.

A *control token* is one that gives a prompt its structure, such as `<|im_end|>`. A
client that could type one could forge a turn of the conversation. To *escape* it, we
put `ESCAPE_MARKER` after its first character. `ChatTemplate` later cuts the prompt at
each marker, so the tokenizer never sees the token whole.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from typica.text.prompts import TooManyTokens

# Digits pass through a template unharmed, and no client can guess these.
ESCAPE_MARKER = f"{secrets.randbits(96):032d}"

# A regex search holds the GIL, so a long text is searched this many characters at once.
_WINDOW_LENGTH = 2**16
_MATCHES_NOTHING = "(?!)"


class EscapeBudget:
    """Refuses a conversation as soon as it has more escapes than it may have tokens.

    At least one token comes before each marker, so such a conversation cannot fit.
    Refusing it early keeps the markers, which are long, from filling the memory.
    """

    def __init__(self, token_limit: int) -> None:
        self._token_limit = token_limit
        self._escape_count = 0

    def count_escape(self) -> None:
        self._escape_count += 1
        if self._escape_count > self._token_limit:
            raise TooManyTokens(self._token_limit, is_exact=False)


class ControlTokenEscaper:
    """Escapes a set of control tokens wherever they occur, even where they overlap."""

    def __init__(self, tokens: set[str]) -> None:
        # A token of one character cannot be cut in two.
        divisible = [token for token in tokens if len(token) > 1]
        # A match takes only a token's first character, and looks ahead for the rest.
        # That is how tokens that overlap are all found.
        branches = []
        for first, tails in _tails_by_first_character(divisible).items():
            branches.append(f"{re.escape(first)}(?={_trie_regex(tails)})")
        self._token_start = re.compile("|".join(branches) or _MATCHES_NOTHING)
        self._max_token_length = max(map(len, tokens), default=0)

    def escape(self, value: Any, budget: EscapeBudget) -> Any:
        """Returns a copy of a JSON value with every string escaped, keys included."""
        if isinstance(value, str):
            return self._escape_text(value, budget)
        if isinstance(value, list):
            return [self.escape(item, budget) for item in value]
        if isinstance(value, dict):
            return {
                self.escape(key, budget): self.escape(item, budget)
                for key, item in value.items()
            }
        return value

    def _escape_text(self, text: str, budget: EscapeBudget) -> str:
        if len(text) <= _WINDOW_LENGTH and not self._token_start.search(text):
            return text
        pieces = []
        piece_start = 0
        for window_start in range(0, len(text), _WINDOW_LENGTH):
            window_end = window_start + _WINDOW_LENGTH
            # A token that starts in this window may end past it.
            search_end = window_end + self._max_token_length
            for match in self._token_start.finditer(text, window_start, search_end):
                if match.start() >= window_end:
                    # The next window will find this one.
                    break
                budget.count_escape()
                pieces.append(text[piece_start : match.end()])
                piece_start = match.end()
        pieces.append(text[piece_start:])
        return ESCAPE_MARKER.join(pieces)


def _trie_regex(words: list[str]) -> str:
    """Returns a regex that matches wherever one of the words starts.

    It reads a prefix that several words share only once, which matters because some
    models have hundreds of tokens that look alike.
    """
    if "" in words:
        # One word is complete here, so the longer ones need not be checked.
        return ""
    branches = []
    for first, tails in _tails_by_first_character(words).items():
        branches.append(re.escape(first) + _trie_regex(tails))
    if len(branches) == 1:
        return branches[0]
    alternatives = "|".join(branches)
    return f"(?:{alternatives})"


def _tails_by_first_character(words: Iterable[str]) -> dict[str, list[str]]:
    """Groups words by their first character, and keeps what follows that character."""
    tails: dict[str, list[str]] = {}
    for word in sorted(words):
        tails.setdefault(word[0], []).append(word[1:])
    return tails
