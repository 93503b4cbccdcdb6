"""Defines `typica tokenize` and `typica bpe-train`, which need no server."""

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
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

    from typica.bpe_dropout.encoder import BPEDropout

STANDARD_INPUT = Path("-")
END_OF_TEXT = "<|endoftext|>"
SMALLEST_VOCABULARY = 256 + 1  # every byte, and END_OF_TEXT
# The trainer reserves memory for the whole vocabulary before it reads a line.
LARGEST_VOCABULARY = 10_000_000
# When the folder is loaded, a new tokenizer.json would take the place of these files,
# or be mixed with them.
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
    """One way to split one line. Its fields are those of the JSON output."""

    index: int  # of the line, among those that are not blank
    sample: int
    tokens: list[int]
    pieces: list[str]
    count: int


Model = Annotated[
    str, typer.Argument(help="A name on the Hugging Face hub, a folder or a GGUF file.")
]
TextFile = Annotated[
    Path,
    typer.Argument(
        help="UTF-8 text, taken line by line.", show_default="standard input"
    ),
]
Dropout = Annotated[
    float, typer.Option(min=0, max=1, help="The probability of dropping a merge.")
]
Seed = Annotated[int | None, typer.Option(help="Makes the output repeatable.")]
Samples = Annotated[
    int, typer.Option(min=1, help="How many segmentations of each line.")
]
TrainingFiles = Annotated[
    list[Path], typer.Argument(help="UTF-8 text to learn from; - is standard input.")
]
VocabSize = Annotated[
    int,
    typer.Option(
        min=SMALLEST_VOCABULARY, max=LARGEST_VOCABULARY, help="The most tokens to keep."
    ),
]
OutFolder = Annotated[
    Path, typer.Option(file_okay=False, help="The folder to save the tokenizer in.")
]


def tokenize(
    model: Model,
    file: TextFile = STANDARD_INPUT,
    dropout: Dropout = 0,
    seed: Seed = None,
    samples: Samples = 1,
) -> None:
    """Split text into tokens, with or without BPE-dropout. A pipe or a file gets JSON
    Lines."""
    from typica.text.tokenizer import load_tokenizer
    from typica.text.vocabulary import Vocabulary

    tokenizer = load_tokenizer(model)
    vocabulary = Vocabulary(tokenizer)
    encoder = _dropout_encoder(tokenizer) if dropout else None
    write = _show_pieces if sys.stdout.isatty() else _write_json

    for index, text in enumerate(_read_lines(file)):
        # Under one seed, all lines that open with the same word would split it alike.
        line_seed = None if seed is None else seed + index
        for sample in range(samples):
            if encoder:
                tokens = encoder.encode(text, dropout, seed=line_seed, sample=sample)
            else:
                tokens = tokenizer.encode(text, verbose=False)
            pieces = vocabulary.texts_of(tokens)
            write(Segmentation(index, sample, tokens, pieces, count=len(tokens)))


def bpe_train(files: TrainingFiles, vocab_size: VocabSize, out: OutFolder) -> None:
    """Learn a byte-level BPE tokenizer from text, for `typica tokenize` and
    transformers."""
    _check_holds_no_model(out)
    tokenizer = _train(files, vocab_size)
    learned_size = tokenizer.get_vocab_size()
    fell_short = learned_size < vocab_size
    if fell_short and learned_size == SMALLEST_VOCABULARY:
        raise TypicaError(
            "There is nothing to learn from: the text has no word of two bytes or more."
        )
    _save(tokenizer, out)
    report = f"Saved a tokenizer of {learned_size:,} tokens in {out}."
    if fell_short:
        report += " The text has too few different words for more."
    print(report)


def _check_holds_no_model(folder: Path) -> None:
    for name in MODEL_FILES:
        if os.path.lexists(folder / name):
            raise TypicaError(
                f"{folder} already holds a tokenizer or a model ({name}): "
                "choose another --out."
            )


def _train(files: list[Path], vocab_size: int) -> "Tokenizer":
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stdout.isatty(),
    )
    lines = chain.from_iterable(_read_lines(file) for file in files)
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer


def _save(tokenizer: "Tokenizer", folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_OF_TEXT)
    try:
        with tempfile.TemporaryDirectory() as draft:
            wrapped.save_pretrained(draft)
            copy_without_replacing(Path(draft), folder)
    except OSError as error:
        raise TypicaError(f"Cannot write to {folder}: {error.strerror}.") from None


def _read_lines(file: Path) -> Iterator[str]:
    """Yields the lines that are not blank, without their endings."""
    with open_text(None if file == STANDARD_INPUT else file) as lines:
        for line in lines:
            if line.strip():
                yield line.removesuffix("\n")


def _dropout_encoder(tokenizer: "PreTrainedTokenizerBase") -> "BPEDropout":
    from typica.bpe_dropout.encoder import BPEDropout

    try:
        return BPEDropout(tokenizer)
    except ValueError as error:
        message = f"{error} Leave out --dropout, or choose another model."
        raise TypicaError(message) from None


def _write_json(segmentation: Segmentation) -> None:
    print(json.dumps(vars(segmentation)), flush=True)


def _show_pieces(segmentation: Segmentation) -> None:
    from rich import get_console
    from rich.text import Text

    separator = Text.assemble(("│", "dim"))
    pieces = separator.join(Text(_printable(piece)) for piece in segmentation.pieces)
    line = Text.assemble((f"{segmentation.count:4}  ", "cyan"), pieces)
    get_console().print(line, soft_wrap=True)


def _printable(piece: str) -> str:
    """Escapes control characters, which the terminal would otherwise obey."""
    characters = []
    for character in piece:
        if character.isprintable():
            characters.append(character)
        else:
            characters.append(character.encode("unicode_escape").decode())
    return "".join(characters)
