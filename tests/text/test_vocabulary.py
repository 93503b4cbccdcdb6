from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, processors
from transformers import PreTrainedTokenizerFast

from tests.bpe_dropout.dropout_fixtures import byte_level, metaspace, with_model
from tests.models import GPT2
from typica.errors import RequestError
from typica.text.prompts import PromptEncoder
from typica.text.tokenizer import byte_tokenizer, load_tokenizer
from typica.text.vocabulary import Vocabulary

texts = st.text("the ferry\n.é中😀", min_size=1)


@cache
def with_bos():
    """Like Llama 2's: it adds a BOS and a space, and falls back on bytes."""
    backend = metaspace()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


@pytest.fixture(scope="module", params=["byte level", "metaspace"])
def tokenizer(request):
    return load_tokenizer(GPT2) if request.param == "byte level" else with_bos()


@given(texts)
def test_the_tokens_bytes_are_the_texts_with_its_leading_space(tokenizer, text):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    expected = " " + text if tokenizer is with_bos() else text
    assert b"".join(map(Vocabulary(tokenizer).bytes_of, tokens)) == expected.encode()


def test_a_byte_level_decoder_is_recognized_among_other_steps():
    tokenizer = byte_tokenizer()
    steps = [decoders.ByteLevel(), decoders.Fuse()]
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(steps)
    pieces = map(Vocabulary(tokenizer).bytes_of, tokenizer.encode("é"))
    assert list(pieces) == [b"\xc3", b"\xa9"]


@pytest.mark.parametrize("piece", ["<｜pad｜>", "two words", "é中"])
def test_a_byte_level_piece_with_other_characters_reads_as_it_decodes(piece):
    backend = with_model(byte_level(), new_pieces=[piece])
    token = backend.token_to_id(piece)
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert vocabulary.text_of(token) == backend.decode([token]) == piece


@given(texts.filter(lambda text: not text.startswith(" ")))
def test_offsets_index_the_text_as_it_was_given(tokenizer, text):
    vocabulary = Vocabulary(tokenizer)
    tokens = tokenizer.encode(text)
    offsets = vocabulary.offsets_in(text, tokens)
    slices = [
        text[start:end]
        for start, end in zip(offsets, [*offsets[1:], None], strict=True)
    ]
    assert offsets[0] == 0 and "".join(slices) == text
    assert slices[2:] == vocabulary.texts_of(tokens)[2:]


@pytest.mark.parametrize(
    ("text", "add", "count"),
    [("the", True, 1), ("<s>the", True, 1), ("<s>the", False, 1), ("the", False, 0)],
)
def test_a_prompt_gets_one_bos_at_most(text, add, count):
    assert (
        PromptEncoder(with_bos())
        .encode(text, 99, add_special_tokens=add)
        .ids.count(with_bos().bos_token_id)
        == count
    )


def test_dropout_says_why_it_cannot_apply():
    encoder = PromptEncoder(load_tokenizer("google-bert/bert-base-uncased"))
    with pytest.raises(
        RequestError, match="needs a BPE tokenizer, and this one is WordPiece"
    ):
        encoder.segment(
            encoder.encode("words", 9, add_special_tokens=False), 9, dropout=0.1, seed=0
        )
