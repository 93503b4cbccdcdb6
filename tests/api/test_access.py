"""Keys, foreign web pages, and what reaches the log."""

import asyncio
import re

import httpx
import pytest

from tests.operating import CHAT, COMPLETIONS
from tests.serving import serve, wait_for
from typica.api.metrics import Metrics
from typica.api.middleware.request_log import RequestLog

KEY = "first-key-8231"
OTHER_KEY = "second-key-5577"
FRIEND = "https://friend.example"
STRANGER = "https://stranger.example"
BODY = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def keyed(tiny_folder):
    with serve(tiny_folder, TYPICA_API_KEY=f"{KEY}, ,{OTHER_KEY}") as server:
        yield server


@pytest.fixture(scope="module")
def keyless(tiny_folder):
    with serve(
        tiny_folder,
        "--api-key=",
        "--cors-origin",
        FRIEND,
        "--allowed-host",
        "LLM.example",
    ) as server:
        yield server


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def complete(server, headers, **body):
    return server.http.post(COMPLETIONS, json=BODY | body, headers=headers)


def preflight(server, origin):
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    return server.http.options(COMPLETIONS, headers={"Origin": origin, **asked})


@pytest.mark.parametrize(
    "headers",
    [
        bearer(KEY),
        bearer(OTHER_KEY),
        {"Authorization": f"bearer {KEY}"},
        {"X-API-Key": KEY},
        {"X-API-Key": KEY, **bearer("a client's placeholder")},
        {"Host": "any.example", **bearer(KEY)},
    ],
)
def test_a_key_admits(keyed, headers):
    assert complete(keyed, headers).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {},
        bearer(KEY[:-1]),
        bearer(KEY + "1"),
        {"Authorization": "Bearer"},
        {"Authorization": f"Basic {KEY}"},
        {"X-API-Key": ""},
        {"X-API-Key": "clé".encode()},
    ],
)
def test_anything_else_gets_401(keyed, headers):
    response = complete(keyed, headers)
    assert (response.status_code, response.headers["WWW-Authenticate"]) == (
        401,
        "Bearer",
    )
    assert response.json()["error"]["code"] == "invalid_api_key"


def test_only_probes_and_pages_go_without_a_key(keyed):
    paths = keyed.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [
        ("get", "/"),
        ("get", "/docs"),
        ("get", "/static/index.html"),
        ("post", "/v1/token/encode"),
    ]
    statuses = {
        path: keyed.http.request(method, path).status_code for method, path in routes
    }
    assert statuses["/metrics"] == 401
    assert {
        path: status for path, status in statuses.items() if status != 401
    } == dict.fromkeys(["/health", "/ready", "/", "/docs", "/static/index.html"], 200)


def test_keys_do_not_share_the_prefix_cache(keyed):
    def cached(key):
        usage = complete(
            keyed, bearer(key), prompt="A long and private beginning. " * 8
        ).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) > 0 for key in (KEY, KEY, OTHER_KEY, OTHER_KEY)] == [
        False,
        True,
        False,
        True,
    ]


def test_prompts_and_keys_stay_out_of_the_log(keyed):
    secret = "swordfish"
    for fields in [
        {},
        {"stream": True},
        {"model": secret},
        {"top_k": secret},
        {"logit_bias": {secret: 1}},
        {"reasoning": {secret: 1}},
        {"guided_regex": f"({secret}"},
    ]:
        complete(keyed, bearer(KEY), prompt=secret, **fields)
    complete(keyed, bearer(secret))
    keyed.http.post(COMPLETIONS, content=f'{{"prompt": {secret}', headers=bearer(KEY))
    keyed.http.post(
        CHAT,
        json={"messages": [{"role": "user", "content": secret}]},
        headers=bearer(KEY),
    )
    for path in [
        f"/{secret}",
        f"/v1/models/{secret}",
        f"/v1/models?key={KEY}",
        f"/static/{secret}",
    ]:
        keyed.http.get(path, headers=bearer(KEY))
    complete(keyed, {"X-Request-Id": "the-last", **bearer(OTHER_KEY)})
    wait_for(lambda: "id=the-last" in keyed.log)
    assert not re.search(f"{secret}|{KEY}|{OTHER_KEY}", keyed.log)


def test_a_crash_is_logged_without_its_message(caplog):
    async def crash(scope, receive, send):
        raise ExceptionGroup("", [KeyError(scope["query_string"])])

    async def call():
        app = RequestLog(crash, Metrics(engine=None, limits=None, memory=None))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.get("http://localhost/?swordfish")

    response = asyncio.run(call())
    assert (response.status_code, response.json()["error"]["type"]) == (
        500,
        "server_error",
    )
    assert f"id={response.headers['X-Request-Id']} failed: KeyError" in caplog.text
    assert "swordfish" not in caplog.text


def test_each_request_has_an_id_and_one_line(keyless):
    assert (
        complete(keyless, {"X-Request-Id": "mine.1"}).headers["X-Request-Id"]
        == "mine.1"
    )
    made_up = complete(keyless, {"X-Request-Id": "not one word"}, top_p=2).headers[
        "X-Request-Id"
    ]
    assert re.fullmatch("[0-9a-f]{16}", made_up)
    wait_for(
        lambda: re.search(
            rf"POST /v1/completions 400 \d+ms id={made_up} "
            r"code=invalid_value param=top_p\n",
            keyless.log,
        )
    )
    [line] = [line for line in keyless.log.splitlines() if "mine.1" in line]
    assert re.search(
        r" POST /v1/completions 200 \d+ms id=mine.1 "
        r"prompt=1 cached=0 generated=1 complete$",
        line,
    )


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *(
            (host, 200)
            for host in [
                "localhost:1",
                "[::1]:1",
                "192.0.2.1",
                "typica",
                "gpu.local",
                "llm.example:1",
            ]
        ),
        *(
            (host, 403)
            for host in [
                "stranger.example",
                "localhost.stranger.example",
                "127.0.0.1.example:1",
            ]
        ),
    ],
)
def test_with_no_key_a_name_that_anyone_could_register_is_refused(
    keyless, host, status
):
    assert complete(keyless, {"Host": host}).status_code == status


@pytest.mark.parametrize(
    "origin", [STRANGER, "null", "http://127.0.0.1:1", f"{FRIEND}.example"]
)
def test_with_no_key_a_foreign_page_is_refused(keyless, origin):
    response = complete(keyless, {"Origin": origin})
    assert response.status_code == 403
    assert "Access-Control-Allow-Origin" not in response.headers


def test_the_servers_own_pages_may_call(keyless):
    assert complete(keyless, {"Origin": keyless.url}).status_code == 200


def test_cors_is_only_for_the_listed_origins(keyless, keyed):
    for response in (preflight(keyless, FRIEND), complete(keyless, {"Origin": FRIEND})):
        assert (
            response.status_code,
            response.headers["Access-Control-Allow-Origin"],
        ) == (200, FRIEND)
    for response in (preflight(keyless, STRANGER), preflight(keyed, FRIEND)):
        assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize(
    ("path", "fields", "logged"),
    [
        ("/v1/responses", {}, "code=unknown_route"),
        ("/health", {}, "code=method_not_allowed"),
        (COMPLETIONS, {"mirostat": 2}, "code=unsupported_parameter param=mirostat"),
        (COMPLETIONS, {"temprature": 2}, "code=unknown_parameter param=*"),
        (
            COMPLETIONS,
            {"logit_bias": {"4111": "a"}},
            "code=invalid_value param=logit_bias.*",
        ),
        (
            COMPLETIONS,
            {"prompt": "a" * 3000},
            "code=context_length_exceeded param=prompt",
        ),
        (
            CHAT,
            {"messages": [{"role": "a"}]},
            "code=invalid_value param=messages.*.role",
        ),
        (
            COMPLETIONS,
            {"stream": True, "custom_token_bans": list(range(259))},
            "code=invalid_request_error prompt=1 generated=0 error",
        ),
    ],
)
def test_the_log_says_why_a_request_was_refused(keyless, path, fields, logged):
    request_id = keyless.http.post(path, json=BODY | fields).headers["X-Request-Id"]
    line = wait_for(lambda: re.search(f"id={request_id} (.*)\n", keyless.log))
    assert line[1] == logged


def test_a_404_says_what_is_served(keyless):
    message = keyless.refusal("/completion", 404, **BODY)["message"]
    assert f"POST {COMPLETIONS}, POST {CHAT}" in message and "GET /v1/models" in message
