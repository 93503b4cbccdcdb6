"""Holds what all requests share, and checks requests against the server's limits."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from fastapi import Request
from transformers import PreTrainedTokenizerFast

from typica.api.memory.accounts import ClientMemory
from typica.api.metrics import Metrics
from typica.api.presets import apply_preset
from typica.engine.client import EngineClient
from typica.engine.messages import Ready
from typica.errors import RequestError, TypicaError
from typica.sampling.params import SamplingParams
from typica.settings import Settings
from typica.text.chat import ChatTemplate
from typica.text.prompts import PromptEncoder
from typica.text.vocabulary import Vocabulary

_LARGE_REQUESTS_AT_ONCE = 2


class Service:
    """The served model: its name, limits, presets and tokenizer, and its engine."""

    def __init__(
        self,
        settings: Settings,
        tokenizer: PreTrainedTokenizerFast,
        chat_template: str | None,
        presets: dict[str, SamplingParams],
        limits: Ready,
    ) -> None:
        self.settings = settings
        self.limits = limits
        self.name = settings.served_model_name or settings.model
        # Each name that a request may give as `model` maps to its preset.
        self.models: dict[str, SamplingParams | None] = {self.name: None}
        for name, preset in presets.items():
            self._add_preset(name, preset)

        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self.encoder = PromptEncoder(tokenizer, chat_template)
        self.chat = ChatTemplate(tokenizer, self.encoder, chat_template)

        self.engine = EngineClient(settings.max_unread_tokens)
        memory_limit = int(settings.max_client_memory_mb * 2**20)
        self.memory = ClientMemory(memory_limit, self.engine.unsent_bytes)
        self.large_request_turns = asyncio.Semaphore(_LARGE_REQUESTS_AT_ONCE)
        self.metrics = Metrics(self.engine, limits, self.memory)
        self.is_draining = False
        self.start_time = int(time.time())

    def _add_preset(self, name: str, preset: SamplingParams) -> None:
        try:
            self._check_sampling(preset)
        except RequestError as error:
            message = f"{self.settings.presets}, preset {name!r}: {error}"
            raise TypicaError(message) from None
        self.models[f"{self.name}:{name}"] = preset

    def check_model(self, model: str) -> None:
        """Refuses a model that is not served. An empty name means the served one."""
        if model and model not in self.models:
            message = (
                f"The model `{model[:200]}` is not served here. "
                f"Choose one of: {', '.join(self.models)}."
            )
            raise RequestError(message, "model", "model_not_found", 404)

    def preset_of(self, model: str) -> SamplingParams | None:
        self.check_model(model)
        return self.models.get(model)

    def sampling_params(self, model: str, sent: SamplingParams) -> SamplingParams:
        """Returns the settings that apply, after the preset and the defaults."""
        params = apply_preset(sent, self.preset_of(model))
        self._check_sampling(params)
        return params

    def _check_sampling(self, params: SamplingParams) -> None:
        self.check_ids(params.logit_bias, "logit_bias")
        self.check_ids(params.custom_token_bans, "custom_token_bans")
        self.check_phrases(params.banned_strings, "banned_strings")
        if params.dry_multiplier:
            self.check_phrases(params.dry_sequence_breakers, "dry_sequence_breakers")

    def check_ids(self, ids: Iterable[int], field: str) -> None:
        largest = max(ids, default=0)
        if largest >= self.limits.vocab_size:
            message = (
                f"{field}: token id {largest} is outside the vocabulary of "
                f"{self.limits.vocab_size}."
            )
            raise RequestError(message, field, "invalid_value")

    def check_choices(self, count: int) -> None:
        limit = self.settings.max_choices
        if count > limit:
            message = (
                f"Prompts × n is {count}, and the limit is {limit} (--max-choices)."
            )
            raise RequestError(message, "n", "limit_exceeded")

    def check_phrases(self, phrases: Sequence[str], field: str) -> None:
        max_count = self.settings.max_phrases
        if len(phrases) > max_count:
            message = f"{field} has more than {max_count} strings (--max-phrases)."
            raise RequestError(message, field, "limit_exceeded")
        max_length = self.settings.max_phrase_length
        if any(len(phrase) > max_length for phrase in phrases):
            message = (
                f"{field} has a string of more than {max_length} characters "
                "(--max-phrase-length)."
            )
            raise RequestError(message, field, "limit_exceeded")


def service_of(http: Request) -> Service:
    return http.app.state.service
