import json
import os
import pty
import subprocess
import sys

import pytest
from rich.text import Text
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from typer.testing import CliRunner

from tests.bpe_dropout.dropout_fixtures import ENGLISH
from typica import BPEDropout
from typica.cli import app

LINES = ENGLISH.splitlines()
AS_PEOPLE_SAVE_IT = {
    "bom": "\ufeff" + ENGLISH,
    "crlf": ENGLISH.replace("\n", "\r\n"),
    "blank lines": "\n" + ENGLISH.replace("\n", "\n \n\n"),
    "no last newline": ENGLISH.rstrip(),
}


def typica(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def records(*arguments):
    result = typica("tokenize", *arguments)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def refusal(*arguments):
    result = typica(*arguments)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    return line


def save(folder, text, encoding="utf-8"):
    file = folder / "text.txt"
    file.write_bytes(text.encode(encoding))
    return file


def start(*arguments, stdout):
    command = [
        sys.executable,
        "-c",
        "from typica.cli import app; app()",
        *map(str, arguments),
    ]
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=stdout,
        env={**os.environ, "NO_COLOR": "1"},
    )


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return save(tmp_path_factory.mktemp("text"), ENGLISH)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("trained") / "new" / "tokenizer"
    result = typica("bpe-train", text, text, "--vocab-size", 500, "--out", folder)
    assert "500 tokens" in result.stdout
    return folder


def test_without_dropout_each_line_gets_its_ordinary_encoding(trained, text):
    tokenizer = AutoTokenizer.from_pretrained(trained)
    assert len(tokenizer) == 500
    assert [record["tokens"] for record in records(trained, text)] == tokenizer(
        LINES
    ).input_ids


def test_samples_are_those_of_the_library(trained, text):
    dropout = BPEDropout(AutoTokenizer.from_pretrained(trained))
    output = records(trained, text, "--dropout", 0.3, "--seed", 5, "--samples", 2)
    assert len(output) == 2 * len(LINES)
    for number, record in enumerate(output):
        index, sample = divmod(number, 2)
        assert (record["index"], record["sample"]) == (index, sample)
        assert record["tokens"] == dropout.encode(
            LINES[index], 0.3, seed=5 + index, sample=sample
        )
        assert record["count"] == len(record["tokens"]) == len(record["pieces"])
        assert "".join(record["pieces"]) == LINES[index]


def test_a_character_of_several_tokens_comes_with_the_last(trained, tmp_path):
    (record,) = records(trained, save(tmp_path, "a日"))
    assert record["pieces"] == ["a", "", "", "日"]


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_files_as_people_save_them_read_like_clean_ones(trained, text, tmp_path, form):
    saved = save(tmp_path, AS_PEOPLE_SAVE_IT[form])
    options = ("--dropout", 0.3, "--seed", 1)
    assert records(trained, saved, *options) == records(trained, text, *options)
    typica("bpe-train", saved, saved, "--vocab-size", 500, "--out", tmp_path)
    assert (tmp_path / "tokenizer.json").read_bytes() == (
        trained / "tokenizer.json"
    ).read_bytes()


def test_a_pipe_gets_each_line_before_the_next_is_read(trained):
    with start("tokenize", trained, stdout=subprocess.PIPE) as process:
        for index in range(2):
            process.stdin.write(b"the wall\n")
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["index"] == index
    assert process.returncode == 0


def test_a_terminal_gets_the_pieces_with_control_characters_as_text(trained):
    screen, terminal = pty.openpty()
    with start("tokenize", trained, stdout=terminal) as process:
        process.communicate(b"the wall\x1b[2J\x07[red]\n")
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    plain = Text.from_ansi(shown.strip()).plain
    assert "│ wall│" in plain
    assert plain.replace("│", "").strip().endswith(r"the wall\x1b[2J\x07[red]")


def test_unreadable_input_is_explained(trained, tmp_path):
    training = ("--vocab-size", 300, "--out", tmp_path / "out")
    for file, reason in [
        (tmp_path / "missing.txt", "No such file"),
        (tmp_path, "Is a directory"),
        (save(tmp_path, "café", "utf-16"), "not UTF-8"),
    ]:
        assert reason in refusal("tokenize", trained, file)
        assert reason in refusal("bpe-train", file, *training)
    assert "nothing to learn" in refusal("bpe-train", save(tmp_path, "\n"), *training)
    assert not (tmp_path / "out").exists()


def test_a_tokenizer_that_is_not_bpe_works_only_without_dropout(tmp_path, text):
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    assert records(tmp_path, text)[0]["tokens"] == [0]
    assert "needs a BPE tokenizer" in refusal(
        "tokenize", tmp_path, text, "--dropout", 0.1
    )


@pytest.mark.parametrize("dropout", ["-0.1", "1.5", "nan"])
def test_dropout_must_be_a_probability(trained, text, dropout):
    assert typica("tokenize", trained, text, "--dropout", dropout).exit_code == 2


def test_training_never_overwrites_a_tokenizer(trained, text):
    assert "already holds" in refusal(
        "bpe-train", text, "--vocab-size", 300, "--out", trained
    )


@pytest.mark.parametrize(
    "name", ["tokenizer_config.json", "tokenizer.model", "vocab.json", "config.json"]
)
def test_training_leaves_a_model_folder_as_it_is(text, tmp_path, name):
    (tmp_path / name).write_text("precious")
    assert name in refusal("bpe-train", text, "--vocab-size", 300, "--out", tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        name: "precious"
    }


def test_a_document_is_neither_tokenized_nor_learnt_from(trained, tmp_path):
    document = save(tmp_path, r"{\rtf1\ansi The ferry\par}")
    assert "RTF" in refusal("tokenize", trained, document)
    assert "RTF" in refusal(
        "bpe-train", document, "--vocab-size", 300, "--out", tmp_path / "out"
    )


def test_training_says_when_the_text_is_too_small(text, tmp_path):
    assert (
        "too few"
        in typica("bpe-train", text, "--vocab-size", 50_000, "--out", tmp_path).stdout
    )
