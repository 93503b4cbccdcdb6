"""Follows one reply: takes each drawn token, and says what to send and when to end."""

from array import array
from itertools import groupby
from typing import NamedTuple

from typica.engine.backtracking import MAX_RETRIES, Backtracker
from typica.engine.messages import Event, Finished, FinishReason, Request, Token
from typica.engine.request_rules import RequestRules
from typica.engine.sequence import Sequence
from typica.grammars.matcher import GrammarMatcher
from typica.sampling.logprobs import Score
from typica.sampling.randomness import prompt_digest, stream_of
from typica.sampling.state import SamplingState
from typica.text.detokenizer import Banned, Detokenizer, Stopped
from typica.text.vocabulary import decode_whole_characters

# After these, all the tokens that would spell a phrase alike are ruled out at once.
_RETRIES_ONE_BY_ONE = 2
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens

_ScoredToken = tuple[int, Score | None]


class Rewind(NamedTuple):
    """Tells the engine to cut the sequence to this length, and draw again."""

    length: int


Outcome = list[Event] | Rewind


class Generation:
    """One choice of a request, from its prompt to its last event.

    It ties together the sequence's three views: the scheduler's, the sampler's and its
    text.
    """

    def __init__(
        self,
        rules: RequestRules,
        index: int,
        digest: bytes,
        grammar: GrammarMatcher | None,
    ) -> None:
        """`digest` is that of the prompt, which is `request.prompts[index]`."""
        request = rules.request
        prompt = request.prompts[index]
        self.request: Request = request
        self.index = index
        self.is_over = False
        # These are other choices, which wait for this one to score their prompt.
        self.followers: list[Generation] = []
        self.sequence = Sequence(
            request.id,
            array("i", prompt.tokens),
            max_length=min(rules.context, len(prompt.tokens) + request.max_tokens),
            cache_salt=request.cache_salt,
        )
        self.state = SamplingState(
            request.params,
            self.sequence.tokens,
            prompt_length=len(prompt.tokens),
            stream=stream_of(prompt.seed, digest),
            bans=rules.bans,
            dry_breakers=rules.dry_breakers,
            constraint=grammar,
            logprobs=request.scores,
        )
        self._rules = rules
        last_tokens = prompt.tokens[-_LONGEST_CHARACTER:]
        last_bytes = b"".join(map(rules.vocabulary.bytes_of, last_tokens))
        _, unfinished = decode_whole_characters(last_bytes)
        self._text: Detokenizer[_ScoredToken] = Detokenizer(rules.text, unfinished)
        self._backtracker = Backtracker() if rules.text.banned else None

    @property
    def is_full(self) -> bool:
        return len(self.sequence.tokens) >= self.sequence.max_length

    def mask_is_ready(self) -> bool:
        """Tells whether the next token can be drawn without waiting for the grammar."""
        return self.state.constraint is None or self.state.constraint.mask_is_ready()

    def take_unscored(self, end: int) -> range:
        """Returns the positions before `end` whose logits score a token of the prompt.

        Each position is returned once, even if it is computed again after a preemption.
        """
        start = self.sequence.prompt_logprobs_start
        if start is None:
            return range(0)
        last = self.state.prompt_length - 1
        self.sequence.prompt_logprobs_start = max(start, end) if end < last else None
        return range(start, min(end, last))

    def accept(self, token: int, score: Score | None) -> Outcome:
        """Takes the token that was drawn."""
        state = self.state
        rules = self._rules
        self.sequence.append(token)
        state.accept(token)
        data = rules.vocabulary.bytes_of(token)
        backtracker = self._backtracker
        if backtracker and backtracker.push(data):
            return self._go_back(backtracker, backtracker.forbid_last(1 << token))

        is_end = token in rules.end_ids
        spelling = ""
        if token in self.request.hidden_ids:
            data = b""
            spelling = rules.spelling_in_stops(token)
        elif is_end and not self.request.include_stop:
            data = b""
        may_stop = state.generated >= state.params.min_tokens
        result = self._text.push(
            (token, score), data, spelling=spelling, may_stop=may_stop
        )
        if isinstance(result, Stopped):
            return self._token_events(result.released) + self.finish("stop")
        if isinstance(result, Banned):
            return self._leave_phrase(result)

        if backtracker:
            backtracker.note_progress(len(result))
            state.vetoes = 0
        events = self._token_events(result)
        if is_end:
            events += self.finish("stop")
        elif self.is_full:
            events += self.finish("length")
        return events

    def leave_dead_end(self) -> Outcome | None:
        """Is called when no token was allowed. Returns None if no phrase caused it."""
        backtracker = self._backtracker
        if backtracker is None or not backtracker.has_ruled_out:
            return None
        count = backtracker.leave_dead_end(self.sequence.tokens[-1])
        if count is None:
            return self.finish("content_filter")
        return self._go_back(backtracker, count)

    def finish(self, reason: FinishReason) -> list[Event]:
        self.is_over = True
        finished = Finished(
            request=self.request.id,
            sequence=self.index,
            reason=reason,
            generated_tokens=self.state.generated,
            cached_tokens=self.sequence.cached_tokens,
        )
        return [*self._token_events(self._text.finish()), finished]

    def _leave_phrase(self, banned: Banned) -> Outcome:
        backtracker = self._backtracker
        assert backtracker
        is_stubborn = backtracker.retries >= _RETRIES_ONE_BY_ONE
        alike = self._rules.tokens_that_complete(banned) if is_stubborn else 0
        phrase_tokens = self.sequence.tokens[-banned.tokens :]
        count = backtracker.leave_phrase(phrase_tokens, alike)
        return self._go_back(backtracker, count)

    def _go_back(self, backtracker: Backtracker, count: int) -> Outcome:
        if backtracker.retries > MAX_RETRIES:
            self._text.rewind_to(0)
            return self.finish("content_filter")
        self._text.rewind_to(backtracker.held)
        self.state.vetoes = backtracker.vetoes
        self.state.retries += 1
        if count:
            self.state.roll_back(count)
        return Rewind(len(self.sequence.tokens) - count)

    def _token_events(self, released: list[tuple[_ScoredToken, str]]) -> list[Event]:
        return [
            Token(self.request.id, self.index, token, text, score)
            for (token, score), text in released
        ]


def new_generations(
    rules: RequestRules, grammar: GrammarMatcher | None
) -> list[Generation]:
    """Returns one for each choice. Of those that share a prompt, one scores it."""
    request = rules.request
    prompts = request.prompts
    grammars = grammar.copies(len(prompts)) if grammar else [None] * len(prompts)
    generations = []
    for _, group in groupby(range(len(prompts)), lambda i: id(prompts[i].tokens)):
        indices = list(group)
        prompt = prompts[indices[0]]
        digest = prompt_digest(prompt.tokens)
        choices = [Generation(rules, i, digest, grammars[i]) for i in indices]
        if request.prompt_scores and prompt.unscored < len(prompt.tokens):
            choices[0].sequence.prompt_logprobs_start = prompt.unscored - 1
            choices[0].followers = choices[1:]
        generations += choices
    return generations
