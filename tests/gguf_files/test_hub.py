"""GGUF files from a hub, which is a mock on loopback."""

import json

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants, hf_api

from tests.conftest import make_kernels
from tests.engine.driving import CONTEXT, load, logits_of
from tests.gguf_files.mock_hub import mock_hub
from tests.gguf_files.writing import Contents, contents_of
from tests.models import random_model, tiny_config
from tests.serving import serve
from typica.errors import TypicaError
from typica.gguf_files.file_names import choose
from typica.model.checkpoint import Checkpoint
from typica.model.loading import load_decoder
from typica.text.tokenizer import byte_tokenizer, load_tokenizer

CONTENTS = "{% for message in messages %}{{ message.content }}{% endfor %}"
PARTS = [f"tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    root = tmp_path_factory.mktemp("repos")
    for folder in ("owner/several/Q8_0", "owner/single"):
        (root / folder).mkdir(parents=True)
    contents = contents_of(random_model(tiny_config("llama")))
    contents.metadata["tokenizer.chat_template"] = "File: " + CONTENTS
    contents.write(root / "owner/several/tiny-Q4_0.gguf", Type.Q4_0)
    contents.write(root / "owner/several/Q8_0/tiny-Q8_0.gguf", Type.Q8_0, 12)
    contents.write(root / "owner/single/tiny.gguf")
    Contents("clip").write(root / "owner/single/mmproj-F16.gguf")
    (root / "owner/single/config.json").write_text('{"model_type": "llama"}')
    return root


@pytest.fixture
def hub(repos, tmp_path, monkeypatch):
    """The library has read its variables already, so this process's are patched."""
    with mock_hub(repos) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        yield url


def downloaded(cache):
    return sorted(path.name for path in cache.rglob("*.gguf") if path.is_symlink())


def logits_from(model):
    return logits_of(load(model, make_kernels("reference")), [1, 2, 3])


def test_only_the_chosen_file_is_downloaded_and_it_then_works_offline(
    hub, repos, tmp_path, monkeypatch
):
    expected = logits_from(repos / "owner/several/Q8_0" / PARTS[0])
    assert torch.equal(logits_from("owner/several:q8_0"), expected)
    assert downloaded(tmp_path) == PARTS

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(logits_from("owner/several:Q8_0"), expected)
    assert load_tokenizer("owner/several:Q8_0").eos_token == "<|end|>"
    with pytest.raises(TypicaError, match="the network"):
        Checkpoint.open("owner/several:Q4_0")


def test_a_tokenizer_and_dummy_weights_download_nothing(hub, tmp_path):
    assert load_tokenizer("owner/single").eos_token == "<|end|>"
    checkpoint = Checkpoint.open("owner/single", is_dummy=True)
    assert checkpoint.config.rope_parameters["long_factor"][-1] == pytest.approx(8)
    load_decoder(checkpoint, make_kernels("reference"), CONTEXT)
    assert downloaded(tmp_path) == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("owner/several", "several GGUF files: choose one as in .*, from Q8_0, Q4_0"),
        ("owner/several:Q4", "no GGUF file for Q4: .* from Q8_0, Q4_0"),
        ("owner/none:Q4_0", "is no folder or public model"),
    ],
)
def test_a_choice_that_picks_no_file(hub, model, message):
    with pytest.raises(TypicaError, match=message):
        Checkpoint.open(model)


def test_a_choice_is_a_whole_word():
    models = ["m.Q4_K.gguf", "m-Q4_K_M-imat.gguf", "m-BF16.gguf", "m_f16.gguf"]
    for choice, path in zip(["Q4_K", "Q4_K_M", "bf16", "F16"], models, strict=True):
        assert choose("repo", models, choice) == path
        assert choose("repo", models, path) == path


def test_serving_with_a_preset_a_grammar_and_another_tokenizer(hub, repos, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "Other: " + CONTENTS
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    options = ["--dtype", "float32", "--kv-cache-gb", 0.01]
    options += ["--max-num-seqs", 2, "--tokenizer", tmp_path / "tokenizer"]
    environment = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path)}
    model = "owner/several:Q4_0"
    with serve(model, *options, **environment, HF_HUB_OFFLINE="0") as server:
        choice = server.complete([1, 2, 3], max_tokens=1, temperature=0, logprobs=0)
        schema = {"name": "answer", "schema": {"type": "boolean"}}
        reply = server.ok(
            "/v1/chat/completions",
            model=f"{model}:sigma",
            messages=[{"role": "user", "content": "Hi"}],
            response_format={"type": "json_schema", "json_schema": schema},
        )
    logits = logits_from(repos / "owner/several/tiny-Q4_0.gguf")
    best = logits[-1].log_softmax(-1).max().item()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([best], abs=1e-3)
    assert reply["usage"]["prompt_tokens"] == len("Other: Hi")
    assert json.loads(reply["choices"][0]["message"]["content"]) in (True, False)
    assert downloaded(tmp_path) == ["tiny-Q4_0.gguf"]
