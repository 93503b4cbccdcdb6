"""What all choices of a request have in common."""

from functools import cache, cached_property, partial

from typica.engine.messages import Request
from typica.sampling.masks import Bans, TokenSet, token_set
from typica.sampling.state import SpecialIds
from typica.text.detokenizer import Banned, StopRules
from typica.text.token_index import TokenIndex
from typica.text.vocabulary import Vocabulary


class RequestRules:
    """A request's stops and bans, which are worked out once for all its choices."""

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        index: TokenIndex,
        special_ids: SpecialIds,
        context: int,
    ) -> None:
        params = request.params
        self.request = request
        self.vocabulary = vocabulary
        self.context = context
        self._index = index
        self.text = StopRules(
            request.stop,
            params.banned_strings,
            include_stop=request.include_stop,
            thinking=request.thinking,
        )
        eos_ids = special_ids.end_of_sequence
        self.bans = Bans(params, eos_ids, request.stop_token_ids, index.vocab_size)
        self.end_ids = request.stop_token_ids
        if not params.ignore_eos:
            self.end_ids |= eos_ids
        breakers = params.dry_sequence_breakers if params.dry_multiplier else []
        self.dry_breakers = frozenset(
            vocabulary.last_token_of(text) for text in breakers if text
        )
        self.spelling_in_stops = cache(partial(_spelling_in, request.stop, vocabulary))

    def tokens_that_complete(self, banned: Banned) -> TokenSet:
        """Returns the tokens that would complete this phrase as the last one did."""
        tokens = self._index.containing(banned.phrase)
        if banned.ending != banned.phrase:
            tokens |= self._index.starting_with(banned.ending)
        return tokens & ~self._end_tokens

    @cached_property
    def _end_tokens(self) -> TokenSet:
        return token_set(self.end_ids)


def _spelling_in(stops: tuple[str, ...], vocabulary: Vocabulary, token: int) -> str:
    """Returns a hidden token's text, if a stop string names it."""
    spelling = vocabulary.text_of(token)
    return spelling if any(spelling in stop for stop in stops) else ""
