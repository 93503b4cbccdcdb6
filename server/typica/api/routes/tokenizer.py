"""Tokenizes and detokenizes, under each of the paths that clients look for.

The POST routes are plain functions, so FastAPI runs them in a thread.
"""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from typica.api.planning.prompts import refusing_past_limit
from typica.api.routes.json_route import JsonRoute
from typica.api.schemas.tokenizer import DetokenizeBody, TokenizeBody
from typica.api.service import service_of
from typica.text.prompts import TooManyTokens

_LIMIT_OPTION = "--max-tokenize-tokens"

router = APIRouter(route_class=JsonRoute)


@router.post("/tokenize", summary="Split text into tokens")
@router.post("/v1/tokenize", include_in_schema=False)
@router.post("/v1/token/encode", include_in_schema=False)
def tokenize(body: TokenizeBody, http: Request) -> Response:
    service = service_of(http)
    limit = service.settings.max_tokenize_tokens
    dropout = body.dropout_under(service.preset_of(body.model))
    with refusing_past_limit(limit, "prompt", _LIMIT_OPTION):
        encoded = service.encoder.encode(
            body.prompt, limit, add_special_tokens=body.add_special_tokens
        )
        segmented = service.encoder.segment(encoded, limit, dropout, body.chosen_seed())
    tokens = segmented.tolist()
    result = {
        "tokens": tokens,
        "pieces": [service.vocabulary.text_of(token) for token in tokens],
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
    service.check_model(body.model)
    service.check_ids(body.tokens, "tokens")
    limit = service.settings.max_tokenize_tokens
    with refusing_past_limit(limit, "tokens", _LIMIT_OPTION):
        if len(body.tokens) > limit:
            raise TooManyTokens(len(body.tokens))
    text = service.vocabulary.decode(body.tokens)
    return {"prompt": text, "text": text}


@router.get("/tokenizer_info", summary="The special tokens and the chat template")
async def tokenizer_info(http: Request) -> dict[str, Any]:
    service = service_of(http)
    return {
        "bos_token": service.tokenizer.bos_token,
        "eos_token": service.tokenizer.eos_token,
        "pad_token": service.tokenizer.pad_token,
        "chat_template": service.chat.source or None,
        "model_max_length": service.limits.context,
    }
