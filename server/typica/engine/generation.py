"""One reply in the making: takes each drawn token, and says what to send and when to stop."""

from array import array
from typing import NamedTuple

from typica.engine.messages import Event, Finished, FinishReason, Request, Token
from typica.engine.sequence import Sequence
from typica.sampling.grammar import Grammar
from typica.sampling.randomness import prompt_digest, stream_of
from typica.sampling.scores import Score
from typica.sampling.state import NotableTokens, SamplingState
from typica.text.phrases import Phrases
from typica.text.reply import ReplyText
from typica.text.vocabulary import Vocabulary

MAX_RETRIES = 64
"""How often a reply may run into a banned phrase without getting any further, before it is ended."""


class Outcome(NamedTuple):
    events: list[Event]
    rewind_to: int | None = None  # the length that the sequence is to be cut to


class Generation:
    def __init__(
        self,
        request: Request,
        index: int,
        state: SamplingState,
        text: ReplyText[tuple[int, Score | None]],
        vocabulary: Vocabulary,
        context: int,
    ) -> None:
        self.request, self.index, self.state = request, index, state
        self.sequence = Sequence(
            request.id,
            state.tokens,
            max_length=min(context, state.prompt_length + request.max_tokens),
            cache_salt=request.cache_salt,
            wanted_from=request.prompts[index].unscored - 1 if request.prompt_scores else None,
        )
        self.is_over = False
        self._text, self._vocabulary = text, vocabulary
        self._retries_left = MAX_RETRIES

    def take_unscored(self, end: int) -> range:
        """The positions before `end` whose logits score a token of the prompt. Each is given once."""
        start, last = self.sequence.wanted_from, self.state.prompt_length - 1
        if start is None:
            return range(0)
        self.sequence.wanted_from = max(start, end) if end < last else None
        return range(start, min(end, last))

    @property
    def is_full(self) -> bool:
        return len(self.state.tokens) >= self.sequence.max_length

    def accept(self, token: int, score: Score | None) -> Outcome:
        state, request = self.state, self.request
        state.tokens.append(token)
        if state.constraint is not None:
            state.constraint.accept(token)
        is_end = token in request.stop_token_ids or (token in state.end_ids and not state.params.ignore_eos)
        is_hidden = token in request.hidden_ids or (is_end and not request.include_stop)
        data = b"" if is_hidden else self._vocabulary.bytes_of(token)
        verdict = self._text.push((token, score), data, may_stop=state.generated >= state.params.min_tokens)

        if verdict.retracted:
            self._retries_left -= 1
            if self._retries_left < 0:
                return Outcome(self.finish("content_filter"))
            state.veto(state.generated - verdict.retracted)
            return Outcome([], rewind_to=len(state.tokens) - verdict.retracted)
        if verdict.released:
            self._retries_left = MAX_RETRIES
        events = self._events(verdict.released)
        if verdict.stopped or is_end:
            events += self.finish("stop")
        elif self.is_full:
            events += self.finish("length")
        return Outcome(events)

    def finish(self, reason: FinishReason) -> list[Event]:
        self.is_over = True
        finished = Finished(
            self.request.id, self.index, reason, self.state.generated, self.sequence.cached_tokens
        )
        return [*self._events(self._text.finish()), finished]

    def _events(self, released: list[tuple[tuple[int, Score | None], str]]) -> list[Event]:
        return [Token(self.request.id, self.index, token, text, score) for (token, score), text in released]


def begin(
    request: Request, vocabulary: Vocabulary, notable: NotableTokens, context: int, grammar: Grammar | None
) -> list[Generation]:
    """A generation for each of the request's prompts."""
    params = request.params
    stops, banned = Phrases(request.stop), Phrases(params.banned_strings, ignore_case=True)
    breakers = [text for text in params.dry_sequence_breakers if text and params.dry_multiplier]
    breaker_ids = frozenset(map(vocabulary.last_token_of, breakers))
    generations = []
    digest = b""
    for index, prompt in enumerate(request.prompts):
        if index == 0 or prompt.tokens is not request.prompts[index - 1].tokens:  # choices share theirs
            digest = prompt_digest(prompt.tokens)
        state = SamplingState(
            params,
            array("i", prompt.tokens),
            prompt_length=len(prompt.tokens),
            stream=stream_of(prompt.seed, prompt.choice, digest),
            end_ids=notable.end_of_sequence | request.stop_token_ids,
            newline=notable.newline,
            dry_breakers=breaker_ids,
            constraint=grammar.fresh_copy() if grammar else None,
        )
        text: ReplyText[tuple[int, Score | None]] = ReplyText(
            stops, banned, include_stop=request.include_stop
        )
        generations.append(Generation(request, index, state, text, vocabulary, context))
    return generations
