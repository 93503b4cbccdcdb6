"""Tokenizing and detokenizing, under each of the paths and field names that clients look for."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field
from pydantic_core import to_json

from typica.api.body import JsonRoute
from typica.api.schemas import SeededBody
from typica.api.service import at_most, service_of
from typica.api.unsupported_fields import RequestBody
from typica.sampling.params import SamplingParams, TokenIds, aliases
from typica.text.prompts import TooManyTokens

router = APIRouter(
    route_class=JsonRoute
)  # its routes are plain functions, which FastAPI runs in a thread

_LIMIT_OPTION = "--max-tokenize-tokens"


class TokenizeBody(SeededBody):
    prompt: str = Field(**aliases("prompt", "text", "content"))
    """The text. Special tokens in it are read as such."""
    add_special_tokens: bool = Field(
        False, **aliases("add_special_tokens", "add_bos_token", "add_special")
    )
    """Start with BOS, if the tokenizer or the chat template does so."""
    bpe_dropout: float = SamplingParams.model_fields["bpe_dropout"]  # type: ignore[assignment]

    def dropout_under(self, preset: SamplingParams | None) -> float:
        """A preset's dropout needs a seed: without one, clients are looking up the ids to ban or bias."""
        return self.bpe_dropout or (
            preset.bpe_dropout if preset and self.seed is not None else 0.0
        )


class DetokenizeBody(RequestBody):
    tokens: TokenIds
    """The token ids."""


@router.post("/tokenize", summary="Split text into tokens")
@router.post("/v1/tokenize", include_in_schema=False)
@router.post("/v1/token/encode", include_in_schema=False)
def tokenize(body: TokenizeBody, http: Request) -> Response:
    service = service_of(http)
    limit, dropout = (
        service.settings.max_tokenize_tokens,
        body.dropout_under(service.preset_of(body.model)),
    )
    with at_most(limit, "prompt", _LIMIT_OPTION):
        encoded = service.encoder.encode(
            body.prompt, limit, add_special_tokens=body.add_special_tokens
        )
        tokens = service.encoder.segment(
            encoded, limit, dropout, body.chosen_seed()
        ).tolist()
    result = {
        "tokens": tokens,
        "pieces": list(map(service.vocabulary.text_of, tokens)),
        "count": len(tokens),
        "length": len(tokens),
        "max_model_len": service.limits.context,
    }
    return Response(to_json(result), media_type="application/json")


@router.post("/detokenize", summary="Join tokens into text")
@router.post("/v1/detokenize", include_in_schema=False)
@router.post("/v1/token/decode", include_in_schema=False)
def detokenize(body: DetokenizeBody, http: Request) -> dict[str, str]:
    service = service_of(http)
    service.preset_of(body.model)
    service.check_ids(body.tokens, "tokens")
    with at_most(
        limit := service.settings.max_tokenize_tokens, "tokens", _LIMIT_OPTION
    ):
        if len(body.tokens) > limit:
            raise TooManyTokens(len(body.tokens))
    text = service.vocabulary.decode(body.tokens)
    return {"prompt": text, "text": text}


@router.get("/tokenizer_info", summary="The special tokens and the chat template")
async def tokenizer_info(http: Request) -> dict[str, Any]:
    service = service_of(http)
    tokens = {
        name: getattr(service.tokenizer, name)
        for name in ("bos_token", "eos_token", "pad_token")
    }
    return tokens | {
        "chat_template": service.chat.source or None,
        "model_max_length": service.limits.context,
    }
