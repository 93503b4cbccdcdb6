"""The playground, in Chromium, against real servers."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving import serve, wait_for
from typica.api.presets import load_presets

NO_BACKGROUND_NETWORKING = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
KEY = "a-kéy-to-keep"
PROMPT = "The keeper of the lighthouse wrote that"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=NO_BACKGROUND_NETWORKING
        )


@contextmanager
def visit(browser, server):
    """Opens the page. An uncaught error, policy breach or outside request fails it."""
    faults = []
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(
        viewport={"width": 1440, "height": 960}, permissions=permissions
    ) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on(
            "console",
            lambda message: (
                "Security Policy" in message.text and faults.append(message)
            ),
        )
        page.on(
            "request",
            lambda request: (
                request.url.startswith(f"{server.url}/") or faults.append(request)
            ),
        )
        page.goto(server.url)
        yield page
    assert not faults


@pytest.fixture
def page(browser, smol):
    with visit(browser, smol) as page:
        page.fill("#seed", "3")
        yield page


def lane(page, name="A"):
    return page.get_by_role("group", name=f"Setting {name}")


def tokens(page, name="A"):
    return lane(page, name).get_by_role("option")


def reply_text(page, name="A"):
    return lane(page, name).get_by_role("listbox").text_content()


def slider(page, label, name="A"):
    return lane(page, name).get_by_role("slider", name=label)


def start(page, prompt=PROMPT, length=6):
    page.fill("#max-tokens", str(length))
    page.fill("#prompt", prompt)
    page.keyboard.press("Control+Enter")


def generate(page, prompt=PROMPT, length=6):
    start(page, prompt, length)
    expect(page.locator("#stop")).to_be_disabled()


def copied(page, button):
    lane(page).get_by_role("button", name=button).click()
    expect(lane(page).get_by_role("button", name="Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def text_from_running(command, **environment):
    environment = {"PATH": os.environ["PATH"]} | environment
    output = subprocess.run(
        ["sh", "-c", command], env=environment, capture_output=True, check=True
    ).stdout
    return json.loads(output)["choices"][0]["text"]


def keeps(count):
    return re.compile(rf"Keeps {count:,} tokens? ")


def test_each_lane_shows_the_reply_of_its_own_settings_coloured_by_deviation(
    page, smol
):
    slider(page, "δ", "B").fill("1.5")
    generate(page)
    for name, more in {
        "A": {},
        "B": {"typical_p_sigma": 0.75, "typical_p_delta": 1.5},
    }.items():
        choice = smol.complete(
            PROMPT, max_tokens=6, seed=3, typical_p=0.35, trace=True, **more
        )
        assert reply_text(page, name) == choice["text"]
        hues = tokens(page, name).evaluate_all(
            "all => all.map(t => t.style.getPropertyValue('--hue'))"
        )
        assert hues == [
            "var(--likely)" if e["deviation"] < 0 else "var(--rare)"
            for e in choice["trace"]
        ]
    assert reply_text(page, "A") != reply_text(page, "B")


def test_sliders_follow_the_servers_schema_and_say_when_they_do_nothing(page, smol):
    schema = smol.http.get("/openapi.json").json()["components"]["schemas"][
        "CompletionBody"
    ]["properties"]
    box = lane(page).get_by_role("spinbutton", name="δ")
    hint = lane(page).locator(".hint")
    box.fill("-7")
    expect(box).to_have_attribute("max", f"{schema['typical_p_delta']['maximum']:g}")
    expect(hint).to_have_text(schema["typical_p_delta"]["description"])
    lane(page).get_by_role("button", name="Turn τ mass off").click()
    expect(slider(page, "τ")).to_have_value("1")
    slider(page, "σ").hover()
    expect(hint).to_contain_text("σ, λ and δ do nothing")
    expect(lane(page).locator(".idle > span")).to_have_text(
        ["σ reach", "λ skew", "δ shift"]
    )


def test_escape_stops_the_replies(page):
    slider(page, "Temperature").fill("0")
    start(page, "1, 2, 3, 4, 5, 6, 7,", length=4000)
    expect(tokens(page).nth(1)).to_be_attached()
    page.keyboard.press("Escape")
    expect(page.locator("#stop")).to_be_disabled()
    expect(lane(page).locator(".outcome")).to_contain_text(
        f"{tokens(page).count()} tokens · stopped"
    )
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_tokens_candidates_are_those_it_was_drawn_from_even_with_dropout(page, smol):
    slider(page, "BPE-dropout").fill("0.4")
    generate(page)
    entry = smol.complete(
        PROMPT, max_tokens=6, seed=3, typical_p=0.35, bpe_dropout=0.4, trace=True
    )["trace"][3]
    with page.expect_response("**/v1/candidates") as answer:
        tokens(page).nth(3).click()
    assert answer.value.json()["entropy"] == pytest.approx(entry["entropy"], abs=1e-3)
    expect(page.locator(".kept-summary")).to_contain_text(keeps(entry["kept"]))
    expect(page.locator(".drawn code")).to_have_text(entry["token"].replace(" ", "·"))
    kept = [
        candidate
        for candidate in answer.value.json()["candidates"]
        if candidate["kept"]
    ]
    expect(page.locator("tr.kept td:first-child")).to_have_text(
        [str(each["rank"]) for each in kept]
    )


def test_the_band_moves_with_the_sliders_and_can_split(page, smol):
    generate(page, length=1)
    tokens(page).first.click()
    bands = page.locator(".kept-band")
    before = bands.bounding_box()["x"]
    for label, value in {"τ": "0.05", "σ": "0.5", "δ": "2"}.items():
        slider(page, label).fill(value)
    last = smol.ok(
        "/v1/candidates",
        prompt=PROMPT,
        typical_p=0.05,
        typical_p_sigma=0.5,
        typical_p_delta=2,
    )
    expect(page.locator(".kept-summary")).to_contain_text(keeps(last["kept"]))
    expect(bands).to_have_count(2)
    assert before < bands.first.bounding_box()["x"] < bands.last.bounding_box()["x"]
    for candidate in last["candidates"]:
        assert candidate["kept"] == any(
            a <= candidate["deviation"] <= b for a, b in last["kept_bands"]
        )


def test_an_answer_about_an_earlier_token_is_dropped(page):
    generate(page, length=2)
    held = []
    page.route("**/v1/candidates", lambda route: held.append(route))
    for position in (0, 1):
        tokens(page).nth(position).click()
    held[0].continue_()
    # Playwright delivers events only during a call.
    wait_for(lambda: page.title() and len(held) == 2)
    expect(page.locator(".details")).to_be_hidden()
    held[1].continue_()
    expect(page.locator(".drawn")).to_contain_text("token 2 of A")


def test_the_keyboard_reaches_every_token(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.uncheck("#compare")
    generate(page, length=16)
    lane(page).get_by_role("spinbutton", name="BPE-dropout").focus()
    for key, position in [
        ("Tab", 0),
        ("ArrowRight", 1),
        ("End", 15),
        ("ArrowLeft", 14),
        ("Home", 0),
    ]:
        page.keyboard.press(key)
        expect(tokens(page).nth(position)).to_be_focused()
    page.keyboard.press("ArrowDown")
    bottom = "token => token.getBoundingClientRect().bottom"
    assert page.locator(":focus").evaluate(bottom) > tokens(page).first.evaluate(bottom)
    page.keyboard.press("Home")
    expect(page.locator(".drawn")).to_contain_text("token 1 of A")
    expect(lane(page, "B")).to_be_hidden()


@pytest.mark.parametrize(("unit", "length"), [("hi</b><img src=x><b>", 14), ("🦊", 6)])
def test_markup_stays_text_and_split_characters_are_whole(page, unit, length):
    page.uncheck("#compare")
    slider(page, "Temperature").fill("0")
    generate(page, unit * 6, length)
    assert reply_text(page).startswith(unit)
    expect(tokens(page)).to_have_count(length)
    tokens(page).first.click()
    expect(page.locator(".details")).to_be_visible()
    expect(page.locator("main :is(b, img), .token *, main code *")).to_have_count(0)


def test_a_whole_tag_in_one_token_or_in_an_error_stays_text(page):
    tag = "<img/src=x>"
    entry = {"id": 1, "token": tag, "surprisal": 1, "deviation": 0}
    events = [
        {"choices": [{"text": tag, "trace": [entry]}]},
        {"error": {"message": tag}},
    ]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/v1/completions", lambda route: route.fulfill(body=stream))
    generate(page)
    tokens(page).click()
    for place in (
        tokens(page),
        lane(page).get_by_role("alert"),
        page.locator(".drawn code"),
    ):
        expect(place).to_have_text(tag)


def test_the_histograms_lie_over_that_of_a_human_text(page, smol):
    text = "She kept her buttons in a tobacco tin, sorted by coat."
    page.fill("#human-text", text)
    page.get_by_role("button", name="Analyze").click()
    generate(page, length=3)
    expect(page.locator(".histograms .series")).to_have_count(3)
    summary = smol.ok("/v1/analyze", text=text)["summary"]
    _, *figures = page.locator("tr[data-series=Human] td").all_text_contents()
    assert [float(figure.replace("−", "-")) for figure in figures] == pytest.approx(
        [summary["tokens"], summary["mean_deviation"], summary["deviation_spread"]],
        abs=0.006,
    )


def test_errors_are_shown_in_words(page):
    page.fill("#human-text", "a")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#human").get_by_role("alert")).to_contain_text(
        "The text is too short"
    )
    generate(page, "word " * 9000)
    expect(lane(page).get_by_role("alert")).to_contain_text("maximum context length")
    page.context.set_offline(True)
    generate(page)
    expect(lane(page).get_by_role("alert")).to_contain_text("cannot be reached")


def test_the_copied_command_gives_the_same_reply(page):
    page.fill("#seed", "")
    generate(page, 'It\'s "$HOME", `date` \\ and café!\nThen')
    command = copied(page, "Copy curl")
    assert (
        json.dumps(page.input_value("#prompt"), ensure_ascii=False).replace(
            "'", r"'\''"
        )
        in command
    )
    assert text_from_running(command) == reply_text(page)


def test_the_copied_preset_loads(page, tmp_path):
    slider(page, "τ").fill("1")
    slider(page, "δ").fill("-0.25")
    (path := tmp_path / "presets.toml").write_text(copied(page, "Copy preset"))
    preset = load_presets(path)["playground-a"]
    assert (preset.typical_p, preset.typical_p_delta) == (1, -0.25)


def test_without_a_clipboard_the_text_is_offered_by_hand(page):
    page.evaluate("delete Navigator.prototype.clipboard")
    lane(page).get_by_role("button", name="Copy preset").click()
    expect(page.get_by_role("textbox", name="Text to copy")).to_have_value(
        re.compile("typical_p = 0.35")
    )


def test_a_phone_shows_the_band_without_scrolling_and_nothing_overflows(page):
    page.set_viewport_size({"width": 320, "height": 640})
    generate(page)
    tokens(page).first.click()
    expect(page.locator(".band")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_key_is_asked_for_kept_in_the_tab_and_never_copied(browser, tiny_folder):
    with (
        serve(tiny_folder, "--kv-cache-gb", "0.1", TYPICA_API_KEY=KEY) as server,
        visit(browser, server) as page,
    ):
        box = page.get_by_label("API key")
        box.fill("wrong")
        box.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
        box.fill(KEY)
        box.press("Enter")
        expect(lane(page)).to_be_visible()
        page.reload()
        page.fill("#seed", "3")
        generate(page)
        command = copied(page, "Copy curl")
        assert KEY not in command
        assert text_from_running(command, TYPICA_API_KEY=KEY) == reply_text(page) != ""
        assert page.evaluate("localStorage.length") == 0
