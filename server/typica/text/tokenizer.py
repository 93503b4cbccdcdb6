"""Loads a checkpoint's tokenizer."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from typica.errors import TypicaError
from typica.gguf_files.model_file import GgufFile
from typica.load_errors import explained_failures, find_file
from typica.logs import drop_handled_warnings
from typica.text.gguf.tokenizer import gguf_tokenizer
from typica.text.tekken import fix_mistral_regex


def load_tokenizer(model: str, *, dummy: bool = False) -> PreTrainedTokenizerFast:
    """Loads the tokenizer of a folder, GGUF file or hub model, and repairs its faults.

    With `dummy`, a folder that has no tokenizer files gets `byte_tokenizer()`.
    """
    if dummy and _is_folder_without_tokenizer(Path(model)):
        return byte_tokenizer()
    drop_handled_warnings()
    with explained_failures(model):
        gguf = GgufFile.find(model)
        tokenizer = gguf_tokenizer(gguf) if gguf else _load_from_checkpoint(model)
    fix_mistral_regex(tokenizer)
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """Builds a tokenizer that has a token for each byte, an EOS token and no merges."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {symbol: token for token, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


def _load_from_checkpoint(model: str) -> PreTrainedTokenizerFast:
    _refuse_tekken_alone(model)
    tokenizer = _load_fast_tokenizer(model)
    if _loses_spaces(tokenizer):
        # Some versions of transformers obey a wrong `tokenizer_class`. The generic
        # class follows the rules in tokenizer.json.
        return PreTrainedTokenizerFast.from_pretrained(model)
    _restore_word_splitting(tokenizer, model)
    return tokenizer


def _restore_word_splitting(tokenizer: PreTrainedTokenizerFast, model: str) -> None:
    """Makes a byte-level tokenizer split words as its tokenizer.json says.

    transformers builds the splitting from the tokenizer's class, and so loses whatever
    the model adds to it, such as SmolLM2's rule that digits stand alone.
    """
    file = find_file(model, "tokenizer.json")
    if file is None:
        return
    stated = json.loads(Path(file).read_bytes()).get("pre_tokenizer") or {}
    steps = stated.get("pretokenizers", [stated])
    if any(step.get("type") == "ByteLevel" for step in steps):
        # This spares the time that the whole vocabulary takes to load again.
        empty_model = {"type": "BPE", "vocab": {}, "merges": []}
        definition = json.dumps({"pre_tokenizer": stated, "model": empty_model})
        splitting = Tokenizer.from_str(definition).pre_tokenizer
        tokenizer.backend_tokenizer.pre_tokenizer = splitting


def _is_folder_without_tokenizer(path: Path) -> bool:
    holders = [*path.glob("tokenizer*"), *path.glob("*.gguf")]
    return path.is_dir() and not holders


def _refuse_tekken_alone(model: str) -> None:
    """Refuses a checkpoint that has its tokenizer only in Mistral's own format.

    transformers would convert it into one with no BOS, no EOS and no chat template.
    """
    if not find_file(model, "tokenizer.json") and find_file(model, "tekken.json"):
        raise TypicaError(
            f"{model} has its tokenizer only as tekken.json, which Typica cannot read: "
            "it needs the tokenizer.json and tokenizer_config.json of the model in "
            "transformers' format."
        )


def _load_fast_tokenizer(model: str) -> PreTrainedTokenizerFast:
    """Loads a tokenizer that is built on the `tokenizers` library, or raises."""
    # Where mistral-common is installed, transformers would prefer that library's
    # tokenizer, which has no such backend.
    tokenizer = AutoTokenizer.from_pretrained(
        model, trust_remote_code=False, mistral_format=False
    )
    if isinstance(tokenizer, PreTrainedTokenizerFast):
        # Given no files, transformers makes up a tokenizer of special tokens alone.
        has_ordinary_tokens = len(tokenizer) > len(tokenizer.all_special_ids)
        if has_ordinary_tokens:
            return tokenizer
    raise TypicaError(
        f"{model} has no tokenizer that Typica can use: it needs a tokenizer.json."
    )


def _loses_spaces(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Says whether the space between two words is gone after encoding and decoding."""
    backend = tokenizer.backend_tokenizer
    ids = backend.encode("a b", add_special_tokens=False).ids
    decoded = backend.decode(ids)
    return " " not in decoded.strip()
