"""Writes one choice of a reply to /v1/completions."""

from collections.abc import Sequence
from typing import Any

from typica.api.output.choices import ChoiceWriter
from typica.api.output.deltas import Delta
from typica.api.schemas.completions import CompletionBody
from typica.engine.messages import Finished, Token
from typica.sampling.logprobs import Score
from typica.text.vocabulary import Vocabulary


class CompletionWriter(ChoiceWriter):
    """Writes the generated text, after the prompt if that is to be echoed."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    bytes_per_logprob = 160

    def __init__(
        self,
        body: CompletionBody,
        prompt_tokens: Sequence[int],
        prompt_text: str | None,
        vocabulary: Vocabulary,
    ) -> None:
        self.echoes_prompt = body.echo
        self._with_logprobs = body.logprobs is not None
        self._prompt_tokens = prompt_tokens
        self._prompt_text = prompt_text
        self._vocabulary = vocabulary
        self._text_length = 0

    def opening(self, prompt_scores: list[Score]) -> Delta | None:
        if not self.echoes_prompt:
            return None
        tokens = self._prompt_tokens
        text = self._prompt_text
        if text is None:
            text = "".join(self._vocabulary.texts_of(tokens))
        self._text_length = len(text)
        if not self._with_logprobs:
            return {"text": text}
        scores = [None, *prompt_scores]  # the first token has no score
        offsets = self._vocabulary.offsets_in(text, tokens)
        return {"text": text, "logprobs": self._logprobs(tokens, scores, offsets)}

    def token(self, event: Token) -> Delta:
        offset = self._text_length
        self._text_length += len(event.text)
        if not self._with_logprobs:
            return {"text": event.text}
        logprobs = self._logprobs([event.id], [event.score], [offset])
        return {"text": event.text, "logprobs": logprobs}

    def closing(self, event: Finished) -> Delta:
        return {"text": "", "finish_reason": event.reason}

    def whole(self, total: Delta) -> Delta:
        if self._with_logprobs and total["logprobs"] is None:
            # A reply with no tokens still has its empty lists.
            total["logprobs"] = self._logprobs([], [], [])
        return total

    def _logprobs(
        self, tokens: Sequence[int], scores: list[Score | None], offsets: list[int]
    ) -> dict[str, Any]:
        top_logprobs = [
            self._top_logprobs(token, score) if score else None
            for token, score in zip(tokens, scores, strict=True)
        ]
        return {
            "tokens": [self._vocabulary.text_of(token) for token in tokens],
            "token_logprobs": [score.logprob if score else None for score in scores],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def _top_logprobs(self, token: int, score: Score) -> dict[str, float]:
        """Returns the logprobs of the alternatives and of the token itself, by text.

        Where two have the same text, the token itself or else the likelier one keeps
        the text as its key, and the other gets another name.
        """
        own_text = self._vocabulary.text_of(token)
        top: dict[str, float] = {}
        for alternative, logprob in score.alternatives:
            key = self._vocabulary.text_of(alternative)
            if alternative != token and (key == own_text or key in top):
                taken = {own_text, *top}
                key = self._vocabulary.unique_name_of(alternative, taken=taken)
            top[key] = logprob
        top[own_text] = score.logprob
        return top
