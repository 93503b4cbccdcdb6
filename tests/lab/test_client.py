"""The lab's client splits a text by an error's code, whatever the error's wording."""

import json

import httpx
import pytest

from typica.errors import TypicaError
from typica.lab.client import Client

URL = "http://127.0.0.1"
TEXT = "a text that is longer than the server takes"


def client_refused_with(error):
    """Returns a client of a mock server that takes at most ten characters."""

    def answer(request):
        text = json.loads(request.content)["text"]
        if len(text) > 10:
            return httpx.Response(400, json={"error": error})
        return httpx.Response(200, json={"tokens": list(text.encode())})

    http = httpx.Client(base_url=URL, transport=httpx.MockTransport(answer))
    return Client(http, URL)


@pytest.mark.parametrize(
    "code",
    [
        "body_too_complex",
        "body_too_large",
        "limit_exceeded",
        "memory_full",
        "request_too_large",
    ],
)
def test_a_text_that_is_too_large_is_sent_in_parts(code):
    client = client_refused_with({"message": "No.", "code": code})
    assert client.tokenize(TEXT) == list(TEXT.encode())


@pytest.mark.parametrize("fields", [{"code": "invalid_value"}, {"code": None}, {}])
def test_any_other_refusal_is_reported_even_if_it_names_a_limit(fields):
    client = client_refused_with({"message": "No (--max-anything).", **fields})
    with pytest.raises(TypicaError, match="refused: No"):
        client.tokenize(TEXT)
