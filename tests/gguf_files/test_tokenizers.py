"""Tokenizers that are built from a file's metadata."""

import os
from pathlib import Path

import pytest
from gguf import TokenType
from transformers import PreTrainedTokenizerFast

from tests.gguf_files.writing import Contents, tokenizer_metadata
from tests.models import SMOL
from typica.bpe_dropout.encoder import BPEDropout
from typica.gguf_files.model_file import GgufFile
from typica.gguf_files.tokens import TokenList
from typica.text.gguf.splitting import SPLITTINGS
from typica.text.tokenizer import load_tokenizer
from typica.text.vocabulary import Vocabulary

# This names a folder like llama.cpp's `models`, which holds its tokenizer tests.
VOCABULARIES = os.environ.get("TYPICA_TEST_GGUF_VOCABULARIES")

TEXT = "<|im_start|>She'll pay  12345 €, 吾輩は猫 🦙\n\n\t x<|im_end|> "


def sentencepiece_file(folder, architecture="llama", **settings):
    special = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL}
    special |= {"</s>": TokenType.CONTROL, "<|end|>": TokenType.USER_DEFINED}
    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    scores = {"bc": -1, "ab": -2, "▁a": -3, "▁abc": -4, "▁▁": -9, "▁▁▁": -9}
    scores |= dict.fromkeys("▁abc", -20)
    types = [*special.values(), *[TokenType.BYTE] * 256]
    settings |= {
        "model": "llama",
        "tokens": [*special, *byte_pieces, *scores],
        "scores": [0.0] * len(types) + [*map(float, scores.values())],
        "token_type": [*map(int, types + [TokenType.NORMAL] * len(scores))],
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return str(Contents(architecture, metadata).write(folder / "vocab.gguf"))


def test_a_byte_level_tokenizer_is_its_original(tmp_path):
    original = PreTrainedTokenizerFast.from_pretrained(SMOL)
    metadata = tokenizer_metadata(original, len(original) + 5, "smollm")
    path = Contents("llama", metadata).write(tmp_path / "vocab.gguf")
    tokenizer = load_tokenizer(str(path))
    assert len(tokenizer) == len(original)
    assert tokenizer.encode(TEXT) == original.encode(TEXT)
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert tokenizer.chat_template == original.chat_template
    assert tokenizer.eos_token == "<|im_end|>"
    assert Vocabulary(tokenizer).special_ids == Vocabulary(original).special_ids
    end_ids = TokenList(GgufFile.find(str(path)).metadata).end_ids()
    ends = set(tokenizer.convert_ids_to_tokens(list(end_ids)))
    assert ends == {"<|endoftext|>", "<|im_end|>", "<reponame>"}


def test_sentencepiece_merges_by_score(tmp_path):
    tokenizer = load_tokenizer(sentencepiece_file(tmp_path))
    assert tokenizer.tokenize("abc ab") == ["▁abc", "▁", "ab"]
    assert tokenizer.tokenize("é    ") == ["▁", "<0xC3>", "<0xA9>", "▁▁▁", "▁"]
    assert tokenizer.tokenize("a<|end|> a") == ["▁a", "<|end|>", "▁", "▁a"]
    assert tokenizer.encode("")[0] == tokenizer.bos_token_id == 1
    assert tokenizer.decode(tokenizer.encode("abc é")[1:]) == "abc é"
    assert Vocabulary(tokenizer).special_ids == {0, 1, 2, 3}

    dropout = BPEDropout(tokenizer)
    draws = {tuple(dropout.encode("abc", 0.5, seed=seed)) for seed in range(20)}
    assert len(draws) > 2
    assert {tokenizer.decode(draw[1:]) for draw in draws} == {"abc"}


def test_sentencepiece_follows_the_files_settings(tmp_path):
    path = sentencepiece_file(tmp_path, add_space_prefix=False, add_bos_token=False)
    assert load_tokenizer(path).tokenize("a a", add_special_tokens=True) == ["a", "▁a"]
    phi3 = load_tokenizer(sentencepiece_file(tmp_path, "phi3"))
    assert phi3.tokenize("<|end|>\n a")[1:] == ["▁a"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "It|'|S| 12345| camelCase|!/|\n"),
        ("default", "It|'|S| |123|45| camelCase|!/|\n"),
        ("llama-bpe", "It|'S| |123|45| camelCase|!/\n"),
        ("qwen2", "It|'S| |1|2|3|4|5| camelCase|!/\n"),
        ("tekken", "It|'S| |1|2|3|4|5| camel|Case|!/\n"),
        ("gpt-4o", "It'S| |123|45| camel|Case|!/\n"),
        ("deepseek-llm", "It|'|S| |12345| camelCase|!/|\n"),
        ("deepseek-v3", "It|'S| |123|45| camelCase|!/\n"),
    ],
)
def test_splitting(name, words):
    text = words.replace("|", "")
    splits = SPLITTINGS[name].pre_tokenizer().pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in splits) == words


@pytest.mark.skipif(not VOCABULARIES, reason="set TYPICA_TEST_GGUF_VOCABULARIES")
def test_llama_cpps_own_cases():
    answer_files = sorted(Path(VOCABULARIES).glob("*.gguf.out"))
    assert answer_files
    for answers in answer_files:
        tokenizer = load_tokenizer(str(answers.with_suffix("")))
        questions = answers.with_suffix(".inp").read_bytes().decode()
        *texts, _ = questions.split("\n__ggml_vocab_test__\n")
        for text, line in zip(texts, answers.read_text().splitlines(), strict=True):
            ids = tokenizer.encode(text, add_special_tokens=False)
            assert ids == [*map(int, line.split())], (answers.name, text)
