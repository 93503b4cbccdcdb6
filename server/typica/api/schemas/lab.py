"""The bodies of /v1/analyze and /v1/candidates, and the reply of the former."""

from pydantic import BaseModel, Field

from typica.api.schemas.base import RequestBody, SeededBody
from typica.api.schemas.completions import OnePrompt
from typica.lab.summary import Summary
from typica.sampling.params import SamplingParams, aliases


class AnalyzeBody(RequestBody):
    text: str
    """The text to score."""


class TokenSurprise(BaseModel):
    token: str
    surprisal: float
    entropy: float
    deviation: float


class Analysis(BaseModel):
    tokens: list[TokenSurprise]
    summary: Summary


class CandidatesBody(SeededBody, SamplingParams):
    prompt: OnePrompt
    """Text or token ids."""
    add_bos_token: bool = Field(True, **aliases("add_bos_token", "add_special_tokens"))
    """Start a text prompt with BOS, if the tokenizer or the chat template does so."""
