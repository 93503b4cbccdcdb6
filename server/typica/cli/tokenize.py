"""`typica tokenize` and `typica bpe-train`: BPE-dropout on text files, with no server."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from typica.errors import TypicaError
from typica.files import copy_without_replacing, open_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from typica.bpe_dropout.encoder import BPEDropout

STANDARD_INPUT = Path("-")
END_OF_TEXT = "<|endoftext|>"
SMALLEST_VOCABULARY = 256 + 1  # every byte, and END_OF_TEXT
LARGEST_VOCABULARY = (
    10_000_000  # the trainer reserves memory for all of it before it reads a line
)
# A new tokenizer.json would take the place of these when the folder is loaded, or be mixed with them.
MODEL_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
)


@dataclass
class Segmentation:
    index: int  # of the line, among those that are not blank
    sample: int
    tokens: list[int]
    pieces: list[str]
    count: int


def tokenize(
    model: Annotated[
        str, typer.Argument(help="A model's name on the Hugging Face Hub, or a folder.")
    ],
    file: Annotated[
        Path,
        typer.Argument(
            help="UTF-8 text, taken line by line.", show_default="standard input"
        ),
    ] = STANDARD_INPUT,
    dropout: Annotated[
        float, typer.Option(min=0, max=1, help="The probability of dropping a merge.")
    ] = 0,
    seed: Annotated[
        int | None, typer.Option(help="Makes the output repeatable.")
    ] = None,
    samples: Annotated[
        int, typer.Option(min=1, help="How many segmentations of each line.")
    ] = 1,
) -> None:
    """Split text into tokens, with or without BPE-dropout. A pipe or a file gets JSON Lines."""
    from typica.text.tokenizer import load_tokenizer
    from typica.text.vocabulary import Vocabulary

    tokenizer = load_tokenizer(model)
    vocabulary = Vocabulary(tokenizer)
    segmenter = _segmenter(tokenizer) if dropout else None
    write = _show_pieces if sys.stdout.isatty() else _write_json

    for index, text in enumerate(_read_lines(file)):
        # Under one seed, all lines that open with the same word would split it the same way.
        line_seed = None if seed is None else seed + index
        for sample in range(samples):
            if segmenter:
                tokens = segmenter.encode(text, dropout, seed=line_seed, sample=sample)
            else:
                tokens = tokenizer.encode(text, verbose=False)
            write(
                Segmentation(
                    index, sample, tokens, vocabulary.texts_of(tokens), len(tokens)
                )
            )


def bpe_train(
    files: Annotated[
        list[Path],
        typer.Argument(help="UTF-8 text to learn from; - is standard input."),
    ],
    vocab_size: Annotated[
        int,
        typer.Option(
            min=SMALLEST_VOCABULARY,
            max=LARGEST_VOCABULARY,
            help="The most tokens to keep.",
        ),
    ],
    out: Annotated[
        Path, typer.Option(file_okay=False, help="The folder to save the tokenizer in.")
    ],
) -> None:
    """Learn a byte-level BPE tokenizer from text, for `typica tokenize` and transformers."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    if taken := [name for name in MODEL_FILES if os.path.lexists(out / name)]:
        raise TypicaError(
            f"{out} already holds a tokenizer or a model ({taken[0]}): choose another --out."
        )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stdout.isatty(),
    )
    tokenizer.train_from_iterator(chain.from_iterable(map(_read_lines, files)), trainer)

    learned = tokenizer.get_vocab_size()
    if learned == SMALLEST_VOCABULARY < vocab_size:
        raise TypicaError(
            "There is nothing to learn from: the text has no word of two bytes or more."
        )
    try:
        with tempfile.TemporaryDirectory() as draft:
            PreTrainedTokenizerFast(
                tokenizer_object=tokenizer, eos_token=END_OF_TEXT
            ).save_pretrained(draft)
            copy_without_replacing(Path(draft), out)
    except OSError as error:
        raise TypicaError(f"Cannot write to {out}: {error.strerror}.") from None
    shortfall = (
        " The text has too few different words for more."
        if learned < vocab_size
        else ""
    )
    print(f"Saved a tokenizer of {learned:,} tokens in {out}.{shortfall}")


def _read_lines(file: Path) -> Iterator[str]:
    """The lines that are not blank, one at a time and without their endings."""
    with open_text(None if file == STANDARD_INPUT else file) as lines:
        yield from (line.removesuffix("\n") for line in lines if line.strip())


def _segmenter(tokenizer: "PreTrainedTokenizerBase") -> "BPEDropout":
    from typica.bpe_dropout.encoder import BPEDropout

    try:
        return BPEDropout(tokenizer)
    except ValueError as error:
        raise TypicaError(
            f"{error} Leave out --dropout, or choose another model."
        ) from None


def _write_json(segmentation: Segmentation) -> None:
    print(json.dumps(vars(segmentation)), flush=True)


def _show_pieces(segmentation: Segmentation) -> None:
    from rich import get_console
    from rich.text import Text

    pieces = Text.assemble(("│", "dim")).join(
        Text(_printable(piece)) for piece in segmentation.pieces
    )
    get_console().print(
        Text.assemble((f"{segmentation.count:4}  ", "cyan"), pieces), soft_wrap=True
    )


def _printable(piece: str) -> str:
    """Control characters as escapes, so that the terminal shows them and does not obey them."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in piece
    )
