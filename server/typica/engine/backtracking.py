"""Decides how far a reply goes back from a banned phrase, and what to rule out.

At first the reply goes back to the token in which the phrase began, and *avoids* that
token there. That steers the text away from the whole phrase, but it may rule out ways
on that were allowed: "blue sky" goes with "blue bird".

So when no token is left, or the retries lead nowhere, the reply is searched
exhaustively. It goes back one token at a time, and *forbids* only what can lead to
nothing but a banned phrase.
"""

from collections import defaultdict
from collections.abc import Sequence

from typica.sampling.masks import TokenSet

_RETRIES_BEFORE_SEARCH = 32
MAX_RETRIES = 1024
"""How often a reply may go back without getting any further, before it is ended."""


class Backtracker:
    """Remembers the tokens that are ruled out at each position of one reply.

    What is ruled out at a position holds only while the tokens before it stay.
    """

    def __init__(self) -> None:
        self.retries = 0  # since the reply last got further
        self._avoided: dict[int, TokenSet] = defaultdict(int)
        self._forbidden: dict[int, TokenSet] = defaultdict(int)
        self._searching_from: int | None = None
        self._furthest = 0
        self._sent = 0
        # The text of each token that is held, which means that it has not been sent.
        self._spellings: list[bytes] = []
        # Held texts that lead nowhere. Other tokens that spell one need not be tried.
        self._dead_ends: list[bytes] = []

    @property
    def held(self) -> int:
        return len(self._spellings)

    @property
    def position(self) -> int:
        """The index in the reply of the next token."""
        return self._sent + self.held

    @property
    def vetoes(self) -> TokenSet:
        """The tokens that may not come next."""
        position = self.position
        return self._avoided.get(position, 0) | self._forbidden.get(position, 0)

    @property
    def has_ruled_out(self) -> bool:
        """Whether anything is ruled out here, or at the position of a held token."""
        return bool(self._avoided or self._forbidden)

    def push(self, spelling: bytes) -> bool:
        """Takes the next token. Returns whether the text is known to lead nowhere."""
        self._spellings.append(spelling)
        if not self._dead_ends:
            return False
        return b"".join(self._spellings).startswith(tuple(self._dead_ends))

    def note_progress(self, sent: int) -> None:
        """Is called when the newest token stays, with how many tokens that released."""
        if sent or self.position > self._furthest:
            self.retries = 0
        self._furthest = max(self._furthest, self.position)
        if not sent:
            return
        text = b"".join(self._spellings[:sent])
        del self._spellings[:sent]
        self._dead_ends = [
            end.removeprefix(text) for end in self._dead_ends if end.startswith(text)
        ]
        for position in range(self._sent, self._sent + sent):
            self._forget(position)
        self._sent += sent
        if self._searching_from is not None and self._searching_from < self._sent:
            self._searching_from = None

    def leave_phrase(self, phrase_tokens: Sequence[int], alike: TokenSet) -> int:
        """Returns how many tokens to take back.

        The tokens in `alike` would complete the phrase just as its last token did.
        """
        if self.retries >= _RETRIES_BEFORE_SEARCH and self._searching_from is None:
            self._searching_from = self.position - 1
        if self._searching_from is not None or len(phrase_tokens) == 1:
            return self.forbid_last(alike | (1 << phrase_tokens[-1]))
        self._go_back(len(phrase_tokens))
        self._avoided[self.position] |= 1 << phrase_tokens[0]
        return len(phrase_tokens)

    def leave_dead_end(self, last_token: int) -> int | None:
        """Is called when no token is left.

        Returns how many to take back, which may be 0, or None if there is no way on.
        """
        self._searching_from = max(self.position, self._searching_from or 0)
        was_avoiding = self._avoided.pop(self.position, 0)
        if was_avoiding:
            return 0
        if not self._spellings:
            return None
        self._dead_ends.append(b"".join(self._spellings))
        return self.forbid_last(1 << last_token)

    def forbid_last(self, tokens: TokenSet) -> int:
        """Takes one token back, rules these out in its place, and returns 1."""
        self._go_back(1)
        self._forbidden[self.position] |= tokens
        return 1

    def _go_back(self, count: int) -> None:
        self.retries += 1
        for _ in range(count):
            self._forget(self.position)
            self._spellings.pop()

    def _forget(self, position: int) -> None:
        self._avoided.pop(position, None)
        self._forbidden.pop(position, None)
