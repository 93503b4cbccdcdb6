import json
import re
import socket
import subprocess
from statistics import fmean

import pytest
from typer.testing import CliRunner

from tests.lab.writing import STORY
from tests.serving import TYPICA, serve
from typica.api.presets import load_presets
from typica.cli import app
from typica.lab.client import connect
from typica.lab.passages import (
    CONTINUATION_TOKENS,
    PROMPT_TOKENS,
    continue_passages,
    score_excerpts,
    shuffled_excerpts,
)
from typica.lab.search import GRID

KEY = "sesame"


def typica(*arguments, **environment):
    return CliRunner().invoke(app, list(map(str, arguments)), env=environment)


def succeeds(*arguments, **environment):
    result = typica(*arguments, **environment)
    assert result.exit_code == 0, result.output
    return result


def refusal(*arguments):
    result = typica(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.fixture
def story(tmp_path):
    file = tmp_path / "story.txt"
    file.write_text(STORY)
    return file


@pytest.fixture(scope="module")
def guarded(tiny_folder):
    with serve(
        tiny_folder, "--api-key", KEY, "--max-analyze-tokens", 100, "--kv-cache-gb", 0.1
    ) as server:
        yield server


def test_analyze_gives_scripts_what_the_route_gives(smol, story):
    lines = succeeds(
        "analyze", story, story, "--json", "--url", f"{smol.url}/v1/"
    ).stdout.splitlines()
    expected = smol.ok("/v1/analyze", text=STORY)
    assert len(lines) == 2
    record = json.loads(lines[0])
    assert record["file"] == str(story)
    assert [each["token"] for each in record["tokens"]] == [
        each["token"] for each in expected["tokens"]
    ]
    for figure in ("tokens", "perplexity", "mean_deviation", "rep", "distinct_ngrams"):
        assert record["summary"][figure] == pytest.approx(
            expected["summary"][figure], abs=1e-3
        )


def test_analyze_draws_a_histogram(smol, story):
    output = succeeds("analyze", story, "--url", smol.url).stdout
    deviations = [
        each["deviation"] for each in smol.ok("/v1/analyze", text=STORY)["tokens"]
    ]
    assert f"mean {fmean(deviations):+.2f}" in output
    share = fmean(-1 <= deviation < 0 for deviation in deviations)
    assert re.search(rf"-1 to +0 +{share:.1%} +█+", output)


def test_a_text_past_the_limit_is_analyzed_in_parts(guarded, story):
    result = succeeds(
        "analyze",
        story,
        "--json",
        "--url",
        guarded.url,
        TYPICA_API_KEY=f"{KEY},another",
    )
    tokens = json.loads(result.stdout)["tokens"]
    assert len(tokens) > 300
    assert "".join(each["token"] for each in tokens) == STORY[1:]


def test_passages_hold_the_text_that_follows_each_prompt(smol):
    with connect(smol.url) as client:
        passages = score_excerpts(
            client, shuffled_excerpts(client, [STORY], seed=0), seed=0
        )
        prompts = [client.detokenize(passage.prompt) for passage in passages]
        first, again = continue_passages(client, passages[:1], [{"top_p": 0.9}] * 2)
    assert len({passage.seed for passage in passages}) == len(passages) == 2
    for prompt, passage in zip(prompts, passages, strict=True):
        assert (len(passage.prompt), len(passage.author)) == (
            PROMPT_TOKENS,
            CONTINUATION_TOKENS,
        )
        assert prompt + "".join(each["token"] for each in passage.author) in STORY
    assert len(first[0].tokens) == CONTINUATION_TOKENS
    assert first[0].text == again[0].text


def test_tune_prints_a_preset_that_loads(smol, story, tmp_path):
    result = succeeds(
        "tune", *[story] * 4, "--budget", 3000, "--name", "ferry", "--url", smol.url
    )
    presets = tmp_path / "presets.toml"
    presets.write_text("[mine]\ntop_p = 0.5  # and no newline" + result.stdout)
    assert load_presets(presets)["mine"].sent_sampling() == {"top_p": 0.5}
    assert load_presets(presets)["ferry"].sent_sampling().keys() == GRID.keys()
    for expected in (
        "Round 5 of 5",
        "4 held-out passages",
        "the author",
        "top-p",
        "min-p",
        "τ 0.35",
    ):
        assert expected in result.stderr


@pytest.mark.parametrize("command", ["analyze", "tune"])
def test_failures_are_one_line(command, smol, guarded, story, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "start `typica serve`" in refusal(
            command, story, "--url", f"127.0.0.1:{silent.getsockname()[1]}"
        )
    assert "--api-key" in refusal(
        command, story, "--url", guarded.url, "--api-key", "wröng"
    )
    assert "check --url" in refusal(command, story, "--url", f"{smol.url}/elsewhere")
    assert "--url is not an address" in refusal(
        command, story, "--url", "127.0.0.1:port"
    )
    assert "--url is not an address" in refusal(command, story, "--url", "")
    assert "Cannot read" in refusal(
        command, tmp_path / "missing.txt", "--url", smol.url
    )
    story.write_text("The")
    assert "too short" in refusal(command, story, "--url", smol.url)
    story.write_text("\n \n")
    assert "holds no text" in refusal(command, story, "--url", smol.url)


def test_tune_refuses_a_name_that_would_not_load(story):
    assert "--name" in refusal("tune", story, "--name", "my voice")


def test_tune_does_not_append_a_name_that_the_file_has(story, tmp_path):
    presets = tmp_path / "presets.toml"
    presets.write_text("[tuned]\ntop_p = 0.5\n")
    with presets.open("a") as output:
        result = subprocess.run(
            [*TYPICA, "tune", story, "--url", ""],
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert (result.returncode, presets.read_text()) == (1, "[tuned]\ntop_p = 0.5\n")
    assert "already has [tuned]" in result.stderr
