"""Tokenizers as they are published, and the BOS token of a completion."""

import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

from tests.models import SMOL, tiny_config
from tests.text.test_vocabulary import with_bos
from typica.errors import TypicaError
from typica.load_errors import find_file
from typica.text.prompts import PromptEncoder
from typica.text.tokenizer import byte_tokenizer, load_tokenizer

LLAMA_3_REGEX = TikTokenConverter().pattern
TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
)


def save_with_llama_3s_regex(folder, *, controls, size=0, bos="<s>", **config):
    """With 1,000 control tokens it has the layout of Mistral's Tekken."""
    symbols = [symbol for _, symbol in sorted(bytes_to_unicode().items())]
    tokens = [
        bos,
        *(f"<SPECIAL_{number}>" for number in range(1, controls)),
        *symbols,
        "he",
        "The",
        "12",
    ]
    tokens += [f"<unused{number}>" for number in range(size - len(tokens))]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [("h", "e"), ("T", "he"), ("1", "2")]))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(LLAMA_3_REGEX), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos).save_pretrained(
        folder
    )
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"} | config))
    return str(folder)


@pytest.mark.parametrize(
    "layout",
    [
        {"controls": 1000, "transformers_version": "4.50.0"},
        {"controls": 1000, "transformers_version": "5.1.0"},
        {"controls": 1000, "model_type": "llama"},
        {"controls": 3, "size": 100_001, "transformers_version": "4.50.0"},
    ],
)
def test_a_mistral_tokenizer_gets_its_own_regex(tmp_path, layout):
    tokenizer = load_tokenizer(save_with_llama_3s_regex(tmp_path, **layout))
    assert tokenizer.tokenize("'The 12") == ["'", "The", "Ġ", "1", "2"]


def test_another_tokenizer_in_a_model_of_mistrals_shape_keeps_its_regex(tmp_path):
    folder = save_with_llama_3s_regex(
        tmp_path,
        controls=3,
        size=100_001,
        bos="<|begin_of_text|>",
        transformers_version="4.50.0",
    )
    assert load_tokenizer(folder).tokenize("'The 12") == ["'", "T", "he", "Ġ", "12"]


def test_a_wrong_tokenizer_class_does_not_lose_the_spaces(tmp_path):
    folder = save_with_llama_3s_regex(tmp_path, controls=3, model_type="llama")
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizerFast"}'
    )
    assert load_tokenizer(folder).tokenize("The he") == ["The", "Ġ", "he"]


def test_words_are_split_as_in_tokenizer_json_whatever_the_class_would_do():
    text = "pay  123, or\n\n4"
    published = Tokenizer.from_file(find_file(SMOL, "tokenizer.json"))
    assert load_tokenizer(SMOL).encode(text) == published.encode(text).ids
    assert load_tokenizer(SMOL).tokenize(text)[1] == "ĠĠ"


def test_tekken_json_is_refused_alone_and_passed_over_beside_tokenizer_json(tmp_path):
    tiny_config("mistral").save_pretrained(tmp_path)
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(TypicaError, match=r"only as tekken\.json"):
        load_tokenizer(str(tmp_path))
    byte_tokenizer().save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path)).eos_token == "<|end|>"


def leaving_bos_to(template, bos="<bos>"):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": bos})
    tokenizer.chat_template = template
    return tokenizer


def completion_prompt(tokenizer, text, override=None, add=True):
    encoded = PromptEncoder(tokenizer, override).encode(
        text, 99, add_special_tokens=add
    )
    assert len(encoded.words) == len(encoded.ids)
    return tokenizer.decode(encoded.ids)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ bos_token }}" + TURNS, "<bos>Hi"),
        ("<bos>" + TURNS, "<bos>Hi"),
        (
            "{% for m in messages %}{{ bos_token if m.role == 'user' }}"
            "{{ m.content }}{% endfor %}",
            "<bos>Hi",
        ),
        (
            "{% for m in messages %}"
            "{{ bos_token }}{{ m.content }}{{ eos_token }}{% endfor %}",
            "Hi",
        ),
        ("{# {{ bos_token }} #}" + TURNS, "Hi"),
        ("{{ raise_exception('no') }}", "Hi"),
        (None, "Hi"),
    ],
)
def test_a_completion_gets_bos_when_the_template_starts_with_it(template, expected):
    tokenizer = leaving_bos_to(template)
    assert completion_prompt(tokenizer, "Hi") == expected
    assert completion_prompt(tokenizer, "<bos>Hi") == "<bos>Hi"
    assert completion_prompt(tokenizer, "Hi", add=False) == "Hi"


def test_a_bos_that_also_closes_every_turn_is_added():
    assert (
        completion_prompt(
            leaving_bos_to("{{ bos_token }}" + TURNS, bos="<|end|>"), "Hi"
        )
        == "<|end|>Hi"
    )


def test_the_operators_template_tells_of_bos_only_where_the_model_has_none():
    override = "{{ bos_token }}" + TURNS
    assert completion_prompt(leaving_bos_to(None), "Hi", override) == "<bos>Hi"
    assert completion_prompt(leaving_bos_to(TURNS), "Hi", override) == "Hi"


def test_a_prompt_gets_no_end_token_that_its_text_does_not_hold():
    tokenizer = byte_tokenizer()
    end = tokenizer.eos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <|end|>", special_tokens=[("<|end|>", end)]
    )
    encoder = PromptEncoder(tokenizer)
    ends = [
        encoder.encode(text, 9, add_special_tokens=True).ids.count(end)
        for text in ("a", "a<|end|>")
    ]
    assert ends == [0, 1]


def test_bos_is_not_added_twice_nor_to_smollm2():
    assert (
        completion_prompt(with_bos(), "the", "{{ bos_token }}" + TURNS).count("<s>")
        == 1
    )
    assert completion_prompt(load_tokenizer(SMOL), "Hi") == "Hi"
