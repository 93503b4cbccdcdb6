"""What the routes share: the model's name and limits, its tokenizer, and the way to the engine."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from fastapi import Request
from transformers import PreTrainedTokenizerFast

from typica.api.memory import ClientMemory
from typica.api.metrics import Metrics
from typica.api.presets import apply_preset
from typica.engine import messages
from typica.engine.client import EngineClient
from typica.errors import RequestError, TypicaError
from typica.sampling.params import SamplingParams
from typica.settings import Settings
from typica.text.chat import ChatTemplate
from typica.text.prompts import Encoded, PromptEncoder, TooManyTokens
from typica.text.vocabulary import Vocabulary


class Service:
    def __init__(
        self,
        settings: Settings,
        tokenizer: PreTrainedTokenizerFast,
        chat_template: str | None,
        presets: dict[str, SamplingParams],
        limits: messages.Ready,
    ) -> None:
        self.settings, self.tokenizer, self.limits = settings, tokenizer, limits
        self.name = settings.served_model_name or settings.model
        self.models: dict[str, SamplingParams | None] = {self.name: None}
        for name, preset in presets.items():
            self.models[f"{self.name}:{name}"] = preset
            try:
                self._check_sampling(preset)
            except RequestError as error:
                raise TypicaError(
                    f"{settings.presets}, preset {name!r}: {error}"
                ) from None
        self.vocabulary = Vocabulary(tokenizer)
        self.encoder = PromptEncoder(tokenizer, chat_template)
        self.chat = ChatTemplate(tokenizer, self.encoder, chat_template)
        self.engine = EngineClient(settings.max_unread_tokens)
        self.memory = ClientMemory(
            int(settings.max_client_memory_mb * 2**20), self.engine.unsent_bytes
        )
        self.metrics = Metrics(self.engine, limits, self.memory)
        self.is_draining = False
        self.started = int(time.time())

    def preset_of(self, model: str) -> SamplingParams | None:
        if model and model not in self.models:
            message = f"The model `{model[:200]}` is not served here. Choose one of: {', '.join(self.models)}."
            raise RequestError(message, "model", "model_not_found", 404)
        return self.models.get(model)

    def sampling(self, model: str, sent: SamplingParams) -> SamplingParams:
        """The settings that apply, after the preset and the defaults."""
        params = apply_preset(sent, self.preset_of(model))
        self._check_sampling(params)
        return params

    def check_ids(self, ids: Iterable[int], field: str) -> None:
        if (largest := max(ids, default=0)) >= self.limits.vocab_size:
            raise RequestError(
                f"{field}: token id {largest} is outside the vocabulary of {self.limits.vocab_size}.",
                field,
                "invalid_value",
            )

    def check_choices(self, count: int) -> None:
        if count > (limit := self.settings.max_choices):
            raise RequestError(
                f"Prompts × n is {count}, and the limit is {limit} (--max-choices).",
                "n",
                "limit_exceeded",
            )

    def check_phrases(self, phrases: Sequence[str], field: str) -> None:
        most, longest = self.settings.max_phrases, self.settings.max_phrase_length
        if len(phrases) > most:
            raise RequestError(
                f"{field} has more than {most} strings (--max-phrases).",
                field,
                "limit_exceeded",
            )
        if any(len(phrase) > longest for phrase in phrases):
            raise RequestError(
                f"{field} has a string of more than {longest} characters (--max-phrase-length).",
                field,
                "limit_exceeded",
            )

    def choices_of(
        self, prompt: Encoded, n: int, dropout: float, seed: int
    ) -> list[messages.Prompt]:
        """What is run for each of `n` replies. Without dropout they share one list of tokens."""
        if not prompt.ids:
            if self.tokenizer.bos_token_id is None:
                raise RequestError(
                    "The prompt is empty, and this model has no BOS token to start from.",
                    "prompt",
                )
            prompt = Encoded([self.tokenizer.bos_token_id], [None])
        self.check_ids(prompt.ids, "prompt")
        segment = partial(self.encoder.segment, prompt, self.limits.context, dropout)
        seeds = [_seed_of_choice(seed, choice) for choice in range(n)]
        segmentations = list(map(segment, seeds)) if dropout else [segment(seed)] * n
        return [
            messages.Prompt(segmentations[choice], seeds[choice], choice)
            for choice in range(n)
        ]

    @contextmanager
    def within_context(self, field: str) -> Iterator[None]:
        try:
            yield
        except TooManyTokens as error:
            context = self.limits.context
            message = (
                f"The prompt has {error.size}, and this model's maximum context length is {context} tokens. "
                f"Shorten it, or set the client's context size to {context}."
            )
            raise RequestError(message, field, "context_length_exceeded") from None

    def _check_sampling(self, params: SamplingParams) -> None:
        self.check_ids(params.logit_bias, "logit_bias")
        self.check_ids(params.custom_token_bans, "custom_token_bans")
        self.check_phrases(params.banned_strings, "banned_strings")
        if params.dry_multiplier:
            self.check_phrases(params.dry_sequence_breakers, "dry_sequence_breakers")


def _seed_of_choice(seed: int, choice: int) -> int:
    """Each choice runs as the only one of its own seed, so a request with that seed replays it.

    Counting up from the seed would make choice 1 of seed 1 the same as choice 0 of seed 2.
    """
    if choice == 0:
        return seed
    digest = hashlib.sha256(f"{seed} {choice}".encode()).digest()
    return int.from_bytes(digest) % 2**53  # JavaScript reads 53 bits


def service_of(http: Request) -> Service:
    return http.app.state.service


@contextmanager
def at_most(limit: int, field: str, option: str) -> Iterator[None]:
    """Words the refusal of a text that is past one of the limits on tokens."""
    try:
        yield
    except TooManyTokens as error:
        raise RequestError(
            f"`{field}` has {error.size}, and the limit is {limit} ({option}).",
            field,
            "limit_exceeded",
        ) from None
