"""When `typica serve` cannot start, it ends with one line that says what to do."""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.models import save_tiny_model, tiny_config
from tests.serving import last_words, serve
from typica.text.tokenizer import byte_tokenizer


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in last_words(
            "any", "--port", taken.getsockname()[1]
        )


def test_a_bad_setting_is_named_as_option_and_variable():
    assert "--max-num-seqs (TYPICA_MAX_NUM_SEQS)" in last_words(
        "any", TYPICA_MAX_NUM_SEQS="many"
    )
    assert "MODEL (TYPICA_MODEL)" in last_words()


@pytest.mark.parametrize(
    ("code", "advice"),
    [("RepoNotFound", "check the name"), ("GatedRepo", "is gated: ask for access")],
)
def test_an_unknown_or_gated_model(code, advice, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        assert advice in last_words(
            "some/model",
            HF_ENDPOINT=endpoint,
            HF_HOME=str(tmp_path),
            HF_HUB_OFFLINE="0",
        )
        hub.shutdown()


def test_too_little_memory(tmp_path):
    tiny_config("llama", vocab_size=2**31, hidden_size=4096).save_pretrained(tmp_path)
    assert "choose a smaller model" in last_words(tmp_path, "--load-format", "dummy")


def test_an_unsupported_architecture(tmp_path):
    assert "is not supported" in last_words(save_tiny_model(tmp_path, "bloom"))


def test_remote_code_stays_off(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "code of its own" in last_words(tmp_path) and not (tmp_path / "ran").exists()


def test_a_bad_presets_file(tmp_path):
    (tmp_path / "presets.toml").write_text("[story]\ntop_p = 3")
    assert "preset 'story', key top_p" in last_words(
        "any", "--presets", tmp_path / "presets.toml"
    )


def test_options_win_over_variables_and_a_presets_file_is_served(tiny_folder, tmp_path):
    (tmp_path / "presets.toml").write_text("[story]\ntop_p = 0.5")
    variables = {
        "TYPICA_MAX_MODEL_LEN": "50",
        "TYPICA_SERVED_MODEL_NAME": "lost",
        "TYPICA_PRESETS": str(tmp_path / "presets.toml"),
    }
    with serve(tiny_folder, "--served-model-name", "org/won", **variables) as server:
        card = server.http.get("/v1/models/org/won:story").json()
        assert (card["max_model_len"], card["preset"]) == (50, {"top_p": 0.5})


def test_help_imports_nothing_heavy():
    check = (
        "import sys, typica.cli; "
        "assert not {'torch', 'transformers', 'numba', 'fastapi'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
