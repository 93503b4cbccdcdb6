"""One reply in the making: takes each drawn token, and says what to send and when to stop."""

from array import array
from functools import cache, cached_property, partial
from itertools import groupby

from typica.engine.backtracking import MAX_RETRIES, Backtracker
from typica.engine.messages import Event, Finished, FinishReason, Request, Token
from typica.engine.sequence import Sequence
from typica.grammars.matcher import Grammar
from typica.sampling.logprobs import Score
from typica.sampling.masks import Bans, TokenSet, token_set
from typica.sampling.randomness import prompt_digest, stream_of
from typica.sampling.state import SamplingState, SpecialIds
from typica.text.detokenizer import Banned, Detokenizer, Stopped, StopRules
from typica.text.token_index import TokenIndex
from typica.text.vocabulary import Vocabulary, decode_whole_characters

_RETRIES_ONE_BY_ONE = (
    2  # after these, all tokens that would spell a phrase alike are ruled out at once
)
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens

_Released = list[tuple[tuple[int, Score | None], str]]


class SharedRules:
    """What all choices of a request have in common. It is worked out once, however many they are."""

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        index: TokenIndex,
        notable: SpecialIds,
        context: int,
    ) -> None:
        params = request.params
        self.request = request
        self.vocabulary = vocabulary
        self.context = context
        self.newline = notable.newline
        self.text = StopRules(
            request.stop,
            params.banned_strings,
            include_stop=request.include_stop,
            thinking=request.thinking,
        )
        self.bans = Bans(
            params, notable.end_of_sequence, request.stop_token_ids, index.vocab_size
        )
        self.end_ids = request.stop_token_ids | (
            frozenset() if params.ignore_eos else notable.end_of_sequence
        )
        breakers = [
            text
            for text in params.dry_sequence_breakers
            if text and params.dry_multiplier
        ]
        self.dry_breakers = frozenset(map(vocabulary.last_token_of, breakers))
        self.spelling_in_stops = cache(partial(_spelling_in, request.stop, vocabulary))
        self._index = index

    def tokens_that_complete(self, banned: Banned) -> TokenSet:
        """Those that would spell this phrase in place of the token that did."""
        tokens = self._index.containing(banned.phrase)
        if banned.ending != banned.phrase:
            tokens |= self._index.starting_with(banned.ending)
        return tokens & ~self._ends

    @cached_property
    def _ends(self) -> TokenSet:
        return token_set(self.end_ids)


def _spelling_in(stops: tuple[str, ...], vocabulary: Vocabulary, token: int) -> str:
    """A hidden token's text, if a stop string names it."""
    spelling = vocabulary.text_of(token)
    return spelling if any(spelling in stop for stop in stops) else ""


class Generation:
    """One choice of a request, from its prompt to its last event."""

    def __init__(
        self, rules: SharedRules, index: int, digest: bytes, grammar: Grammar | None
    ) -> None:
        self.request = request = rules.request
        self.index = index
        prompt = request.prompts[index]
        self.state = SamplingState(
            request.params,
            array("i", prompt.tokens),
            prompt_length=len(prompt.tokens),
            stream=stream_of(prompt.seed, digest),
            bans=rules.bans,
            newline=rules.newline,
            dry_breakers=rules.dry_breakers,
            constraint=grammar,
        )
        self.sequence = Sequence(
            request.id,
            self.state.tokens,
            max_length=min(rules.context, len(prompt.tokens) + request.max_tokens),
            cache_salt=request.cache_salt,
        )
        self.followers: list[
            Generation
        ] = []  # other choices, which wait for this one to score their prompt
        self.is_over = False
        self.rewind_to: int | None = (
            None  # the length that the engine is to cut the sequence to
        )
        self._rules = rules
        prompt_end = b"".join(
            map(rules.vocabulary.bytes_of, prompt.tokens[-_LONGEST_CHARACTER:])
        )
        _, unfinished = decode_whole_characters(prompt_end)
        self._text: Detokenizer[tuple[int, Score | None]] = Detokenizer(
            rules.text, unfinished
        )
        self._backtracker = Backtracker() if rules.text.banned else None

    def take_unscored(self, end: int) -> range:
        """The positions before `end` whose logits score a token of the prompt. Each is given once."""
        start = self.sequence.prompt_logprobs_start
        last = self.state.prompt_length - 1
        if start is None:
            return range(0)
        self.sequence.prompt_logprobs_start = max(start, end) if end < last else None
        return range(start, min(end, last))

    @property
    def is_full(self) -> bool:
        return len(self.state.tokens) >= self.sequence.max_length

    def has_mask(self) -> bool:
        """Whether the next token can be drawn without waiting for the grammar."""
        return self.state.constraint is None or self.state.constraint.has_mask()

    def accept(self, token: int, score: Score | None) -> list[Event]:
        """Takes the token that was drawn. It may set `rewind_to`."""
        state = self.state
        rules = self._rules
        request = self.request
        state.tokens.append(token)
        if state.constraint is not None:
            state.constraint.accept(token)
        data = rules.vocabulary.bytes_of(token)
        backtracker = self._backtracker
        if backtracker and backtracker.push(data):
            return self._go_back(backtracker, backtracker.forbid_last(1 << token))

        is_end = token in rules.end_ids
        spelling = ""
        if token in request.hidden_ids:
            data = b""
            spelling = rules.spelling_in_stops(token)
        elif is_end and not request.include_stop:
            data = b""
        may_stop = len(state.tokens) - state.prompt_length >= state.params.min_tokens
        outcome = self._text.push(
            (token, score), data, spelling=spelling, may_stop=may_stop
        )

        if not isinstance(outcome, list):
            return (
                self._stop(outcome)
                if isinstance(outcome, Stopped)
                else self._leave_phrase(outcome)
            )
        if backtracker:
            backtracker.note_progress(len(outcome))
            state.vetoes = 0
        events = self._events(outcome)
        if is_end:
            events += self.finish("stop")
        elif len(state.tokens) >= self.sequence.max_length:
            events += self.finish("length")
        return events

    def leave_dead_end(self) -> list[Event] | None:
        """For when no token was allowed. None if banned phrases are not the cause. It may set `rewind_to`."""
        backtracker = self._backtracker
        if not (backtracker and backtracker.has_gone_back):
            return None
        count = backtracker.leave_dead_end(self.state.tokens[-1])
        return (
            self.finish("content_filter")
            if count is None
            else self._go_back(backtracker, count)
        )

    def finish(self, reason: FinishReason) -> list[Event]:
        self.is_over = True
        finished = Finished(
            self.request.id,
            self.index,
            reason,
            self.state.generated,
            self.sequence.cached_tokens,
        )
        return [*self._events(self._text.finish()), finished]

    def _stop(self, stopped: Stopped[tuple[int, Score | None]]) -> list[Event]:
        return self._events(stopped.released) + self.finish("stop")

    def _leave_phrase(self, banned: Banned) -> list[Event]:
        backtracker = self._backtracker
        assert backtracker
        is_stubborn = backtracker.retries >= _RETRIES_ONE_BY_ONE
        alike = self._rules.tokens_that_complete(banned) if is_stubborn else 0
        count = backtracker.leave_phrase(self.state.tokens[-banned.tokens :], alike)
        return self._go_back(backtracker, count)

    def _go_back(self, backtracker: Backtracker, count: int) -> list[Event]:
        state = self.state
        if backtracker.retries > MAX_RETRIES:
            self._text.keep_held(0)
            return self.finish("content_filter")
        self._text.keep_held(backtracker.held)
        state.vetoes = backtracker.vetoes
        state.retries += 1
        if state.constraint is not None and count:
            state.constraint.roll_back(count)
        self.rewind_to = len(state.tokens) - count
        return []

    def _events(self, released: _Released) -> list[Event]:
        return [
            Token(self.request.id, self.index, token, text, score)
            for (token, score), text in released
        ]


def begin(rules: SharedRules, grammar: Grammar | None) -> list[Generation]:
    """A generation for each of the request's prompts. Where choices share one, only the first scores it."""
    request = rules.request
    grammars = (
        grammar.copies(len(request.prompts))
        if grammar
        else [None] * len(request.prompts)
    )
    generations = []
    for _, group in groupby(
        enumerate(request.prompts), key=lambda entry: id(entry[1].tokens)
    ):
        indices = [index for index, _ in group]
        prompt = request.prompts[indices[0]]
        digest = prompt_digest(prompt.tokens)
        first, *others = [
            Generation(rules, index, digest, grammars[index]) for index in indices
        ]
        if request.prompt_scores and prompt.unscored < len(prompt.tokens):
            first.sequence.prompt_logprobs_start = prompt.unscored - 1
            first.followers = others
        generations += [first, *others]
    return generations
