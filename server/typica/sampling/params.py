"""Each sampling field, declared once. Its default is its off value.

Validation, OpenAPI, presets, the docs' reference table and the playground all read
these declarations.
"""

import json
import math
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

DEFAULT_TYPICAL_P = 0.35
TYPICAL_EXTENSIONS = ("typical_p_sigma", "typical_p_lambda", "typical_p_delta")
SET_BY_DYNATEMP_RANGE = ("dynamic_temperature", "dynatemp_min", "dynatemp_max")
# A lower bias removes a token no more surely, and its square may overflow float32.
_LEAST_BIAS = -1e6

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
_MinusOneIsOff = BeforeValidator(lambda value: 0 if value == -1 else value)

# While its switch is off, a field may hold anything: clients send every slider.
_SWITCH_OF = {
    "repetition_penalty_range": "repetition_penalty",
    "dry_base": "dry_multiplier",
    "dry_allowed_length": "dry_multiplier",
    "dry_penalty_last_n": "dry_multiplier",
    "dry_sequence_breakers": "dry_multiplier",
    "dynatemp_min": "dynamic_temperature",
    "dynatemp_max": "dynamic_temperature",
    "dynatemp_exponent": "dynamic_temperature",
    "xtc_threshold": "xtc_probability",
}


def aliases(*names: str) -> dict[str, Any]:
    """Returns the `Field` options for a field's names. The first that is sent wins."""
    return {"validation_alias": AliasChoices(*names)}


def from_json_text(value: Any) -> Any:
    """Reads a value that some clients send as JSON within a string."""
    try:
        return json.loads(value or "[]") if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("is nested too deeply") from None


def _read_bias(bias: Any) -> Any:
    if bias is True:
        raise ValueError("should be a number, or false for a ban")
    return False if bias == -math.inf else bias


Bias = Annotated[
    Annotated[float, Field(le=100), Tag("[amount]")]
    | Annotated[Literal[False], Tag("[ban]")],
    Discriminator(lambda bias: "[ban]" if bias is False else "[amount]"),
    BeforeValidator(_read_bias),
]


def _biases_by_token(value: Any) -> Any:
    """Reads llama.cpp's list of pairs. A token's biases add up, and a ban wins."""
    pairs = from_json_text(value)
    if not isinstance(pairs, list):
        return pairs
    biases: dict[str, Any] = {}
    for pair in pairs:
        is_pair = isinstance(pair, list) and len(pair) == 2
        if not is_pair or not isinstance(pair[1], int | float):
            raise ValueError(
                "each item should be a pair of a token id and a number or false"
            )
        token = str(pair[0])
        bias = _read_bias(pair[1])
        earlier = biases.get(token, 0)
        is_banned = bias is False or earlier is False
        biases[token] = False if is_banned else earlier + bias
    return biases


def _split_ids(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [item for item in value.split(",") if item.strip()]


class SamplingParams(BaseModel):
    """The settings of every sampler, as a request or a preset gives them."""

    model_config = ConfigDict(
        allow_inf_nan=False, use_attribute_docstrings=True, frozen=True
    )

    typical_p: float = Field(
        1.0, ge=0, le=1, **aliases("typical_p", "typical", "typ_p")
    )
    """τ: keep the tokens whose surprisal is nearest the entropy, until they hold this
    much probability. It is 0.35 when it is not sent and σ, λ or δ is.
    """
    typical_p_sigma: float = Field(0.0, ge=0, le=100)
    """σ: also keep rarer tokens, out to σ times the likeliest token's distance. Useful:
    0.5 to 1.
    """
    typical_p_lambda: float = Field(1.0, gt=0, le=100)
    """λ: multiply distances on the likely side, except those of special tokens. Useful:
    1 to 2.
    """
    typical_p_delta: float = Field(0.0, ge=-10, le=10)
    """δ: move the centre by this many nats; positive favours rarer tokens. Useful: 0 to
    0.5.
    """

    temperature: float = Field(1.0, ge=0, le=100, **aliases("temperature", "temp"))
    """Divides the logits. 0 takes the likeliest token after bans and penalties."""
    temperature_last: bool = False
    """Apply temperature after the filters, not before."""
    dynamic_temperature: bool = False
    """Set each token's temperature from the entropy, between `dynatemp_min` and
    `dynatemp_max`.
    """
    dynatemp_min: float = Field(
        1.0, ge=0, le=100, **aliases("dynatemp_min", "dynatemp_low")
    )
    """The dynamic temperature when one token is certain."""
    dynatemp_max: float = Field(
        1.0, ge=0, le=100, **aliases("dynatemp_max", "dynatemp_high")
    )
    """The dynamic temperature when all candidates are equally likely."""
    dynatemp_exponent: float = Field(
        1.0, ge=0, le=100, **aliases("dynatemp_exponent", "temp_exponent")
    )
    """The power to which the entropy's share of its maximum is raised."""
    dynatemp_range: float = Field(0.0, ge=0, le=100)
    """Dynamic temperature over `temperature` ± this, unless `dynamic_temperature` is
    sent.
    """

    top_n_sigma: Annotated[float, _MinusOneIsOff] = Field(
        0.0, ge=0, le=100, **aliases("top_n_sigma", "nsigma")
    )
    """Keep the logits within this many standard deviations of the largest."""
    top_k: Annotated[int, _MinusOneIsOff] = Field(0, ge=0, lt=2**31)
    """Keep this many of the likeliest tokens. -1 is off too."""
    top_p: float = Field(1.0, ge=0, le=1)
    """Keep the likeliest tokens, until they hold this much probability."""
    top_a: float = Field(0.0, ge=0, le=100)
    """Keep the tokens whose probability is at least this times the square of the
    largest.
    """
    min_p: float = Field(0.0, ge=0, le=1)
    """Keep the tokens whose probability is at least this times the largest."""
    xtc_probability: float = Field(0.0, ge=0, le=1)
    """How often XTC removes the tokens that reach `xtc_threshold`, all but the least
    likely of them.
    """
    xtc_threshold: float = Field(0.1, ge=0, le=1)
    """The probability from which XTC counts a token as a top choice."""

    repetition_penalty: float = Field(
        1.0,
        ge=0.01,
        le=100,
        **aliases("repetition_penalty", "repeat_penalty", "rep_pen"),
    )
    """Divides the positive logits, and multiplies the negative, of tokens in the prompt
    or the reply.
    """
    repetition_penalty_range: Annotated[int, _MinusOneIsOff] = Field(
        0,
        ge=0,
        lt=2**31,
        **aliases(
            "repetition_penalty_range",
            "rep_pen_range",
            "repeat_last_n",
            "penalty_range",
            "repetition_range",
        ),
    )
    """How many tokens that penalty looks back; 0 or -1 for the whole context. In a
    request, `repeat_last_n: 0` switches `repeat_penalty` off, as in llama.cpp.
    """
    penalize_nl: bool = True
    """Whether that penalty covers the newline token."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """Subtracted from a token's logit for each time that it occurs in the reply."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Subtracted from the logit of each token that occurs in the reply."""
    dry_multiplier: float = Field(0.0, ge=0, le=100)
    """DRY's penalty for a token that would extend a repeat of `dry_allowed_length`
    tokens.
    """
    dry_base: float = Field(1.75, ge=1, le=100)
    """The factor by which that penalty grows with each further token of the repeat."""
    dry_allowed_length: int = Field(2, ge=0, lt=2**31)
    """The longest repeat that goes unpenalised."""
    dry_penalty_last_n: Annotated[int, _MinusOneIsOff] = Field(
        0, ge=0, lt=2**31, **aliases("dry_penalty_last_n", "dry_range")
    )
    """How many tokens DRY looks back; 0 or -1 for the whole context."""
    dry_sequence_breakers: Annotated[Strings, BeforeValidator(from_json_text)] = [
        "\n",
        ":",
        '"',
        "*",
    ]
    """Strings whose last token ends a repeat: a list, or a string that holds a JSON
    list.
    """

    logit_bias: Annotated[
        dict[TokenId, Bias], Field(fail_fast=True), BeforeValidator(_biases_by_token)
    ] = {}
    """Added to the logits of these token ids: any number up to 100, or `false` for a
    ban. An object, or a list of `[id, bias]` pairs.
    """
    custom_token_bans: Annotated[TokenIds, BeforeValidator(_split_ids)] = []
    """Token ids that are never drawn: a list, or a string with commas between them."""
    banned_strings: Strings = []
    """Phrases that never reach the reply, in any letter case: the server goes back and
    draws again.
    """
    ban_eos_token: bool = Field(
        False, **aliases("ban_eos_token", "use_default_badwordsids")
    )
    """Never draw an end-of-sequence token."""
    ignore_eos: bool = Field(False, **aliases("ignore_eos", "bypass_eos"))
    """Go on past an end-of-sequence token."""
    min_tokens: int = Field(
        0, ge=0, lt=2**31, **aliases("min_tokens", "min_new_tokens")
    )
    """Draw no end-of-sequence token, and heed no stop string, before this many tokens.
    """

    bpe_dropout: float = Field(0.0, ge=0, le=1)
    """The probability of skipping each merge when the prompt is tokenized."""

    @field_validator(*_SWITCH_OF, mode="wrap")
    @classmethod
    def _anything_while_off(
        cls, value: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        assert info.field_name
        try:
            return check(value)
        except ValidationError:
            switch = _SWITCH_OF[info.field_name]
            if info.data.get(switch) != OFF[switch]:
                raise
            return OFF[info.field_name]

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    @cached_property
    def banned_ids(self) -> NDArray[np.int32]:
        by_bias = [token for token, bias in self.logit_bias.items() if bias is False]
        return np.array([*self.custom_token_bans, *by_bias], np.int32)

    @cached_property
    def biases(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The tokens of `logit_bias`, and the amount for each."""
        amounts = (
            -math.inf if bias is False else max(bias, _LEAST_BIAS)
            for bias in self.logit_bias.values()
        )
        return np.fromiter(self.logit_bias, np.int32), np.fromiter(amounts, np.float32)

    def sent_sampling(self) -> dict[str, Any]:
        """Returns the sampling fields that were sent, without those of a subclass."""
        sent = [name for name in self.model_fields_set if name in OFF]
        return {name: getattr(self, name) for name in sent}

    def with_implied(self) -> Self:
        """Fills in what some fields imply for others that were not sent."""
        implied: dict[str, Any] = {}
        if any(getattr(self, name) != OFF[name] for name in TYPICAL_EXTENSIONS):
            implied["typical_p"] = DEFAULT_TYPICAL_P
        if self.dynatemp_range:
            implied["dynamic_temperature"] = True
            implied["dynatemp_min"] = max(0.0, self.temperature - self.dynatemp_range)
            implied["dynatemp_max"] = self.temperature + self.dynatemp_range
        for name in self.model_fields_set:
            implied.pop(name, None)
        return self.model_copy(update=implied)


OFF: dict[str, Any] = {
    name: field.default for name, field in SamplingParams.model_fields.items()
}
"""The value with which each field does nothing."""
