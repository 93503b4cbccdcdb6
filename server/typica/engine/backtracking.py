"""Decides how far a reply goes back when it runs into a banned phrase, and what it may then not draw.

At first it goes back to the token in which the phrase began, and avoids that token there. That steers the
text away from the whole phrase, but may rule out ways on that were allowed: "blue sky" with "blue bird".
So when no token is left, or the retries lead nowhere, it searches exhaustively: it takes back one token at
a time, and rules out only what can lead to nothing but a banned phrase.
"""

from collections import defaultdict
from collections.abc import Sequence

from typica.sampling.masks import TokenSet

_RETRIES_BEFORE_SEARCH = 32
MAX_RETRIES = 1024
"""How often a reply may go back without getting any further, before it is ended."""


class Backtracker:
    """A *place* is an index in the reply. What is ruled out there holds only for the tokens before it."""

    def __init__(self) -> None:
        self.retries = 0  # since the reply last got further
        self._avoided: dict[int, TokenSet] = defaultdict(int)
        self._forbidden: dict[int, TokenSet] = defaultdict(int)
        self._searching_from: int | None = None
        self._furthest = 0
        # What each token that has not been sent spells, and the texts of such tokens that lead nowhere.
        # Other tokens may spell the same text, and need not be tried again.
        self._spellings: list[bytes] = []
        self._dead_ends: list[bytes] = []
        self._sent = 0

    @property
    def held(self) -> int:
        return len(self._spellings)

    @property
    def place(self) -> int:
        return self._sent + self.held

    @property
    def vetoes(self) -> TokenSet:
        """The tokens that may not come next."""
        return self._avoided.get(self.place, 0) | self._forbidden.get(self.place, 0)

    @property
    def has_gone_back(self) -> bool:
        """Whether anything is ruled out here, or on the way here from what has been sent."""
        return bool(self._avoided or self._forbidden)

    def push(self, spelling: bytes) -> bool:
        """Takes the next token. Returns whether the text is known to lead nowhere."""
        self._spellings.append(spelling)
        return bool(self._dead_ends) and b"".join(self._spellings).startswith(
            tuple(self._dead_ends)
        )

    def note_progress(self, sent: int) -> None:
        """The newest token stays, and this many more tokens have been sent."""
        if sent or self.place > self._furthest:
            self.retries = 0
        self._furthest = max(self._furthest, self.place)
        if not sent:
            return
        text = b"".join(self._spellings[:sent])
        self._dead_ends = [
            end.removeprefix(text) for end in self._dead_ends if end.startswith(text)
        ]
        del self._spellings[:sent]
        for place in range(self._sent, self._sent + sent):
            self._forget(place)
        self._sent += sent
        if self._searching_from is not None and self._searching_from < self._sent:
            self._searching_from = None

    def leave_phrase(self, phrase_tokens: Sequence[int], also: TokenSet) -> int:
        """Returns how many tokens to take back. `also` would spell the phrase as the last of them did."""
        if self.retries >= _RETRIES_BEFORE_SEARCH and self._searching_from is None:
            self._searching_from = self.place - 1
        if self._searching_from is not None or len(phrase_tokens) == 1:
            return self.forbid_last(also | 1 << phrase_tokens[-1])
        self._go_back(len(phrase_tokens))
        self._avoided[self.place] |= 1 << phrase_tokens[0]
        return len(phrase_tokens)

    def leave_dead_end(self, last_token: int) -> int | None:
        """No token is left. Returns how many to take back, perhaps 0, or None if there is no way on."""
        self._searching_from = max(self.place, self._searching_from or 0)
        if self._avoided.pop(self.place, 0):
            return 0
        if not self._spellings:
            return None
        self._dead_ends.append(b"".join(self._spellings))
        return self.forbid_last(1 << last_token)

    def forbid_last(self, tokens: TokenSet) -> int:
        """Takes one token back, and rules these out in its place."""
        self._go_back(1)
        self._forbidden[self.place] |= tokens
        return 1

    def _go_back(self, count: int) -> None:
        self.retries += 1
        for _ in range(count):
            self._forget(self.place)
            self._spellings.pop()

    def _forget(self, place: int) -> None:
        self._avoided.pop(place, None)
        self._forbidden.pop(place, None)
