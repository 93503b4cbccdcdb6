"""Loads a checkpoint's tokenizer."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from typica.errors import TypicaError
from typica.load_errors import explained_failures, find_file
from typica.logs import drop_handled_warnings
from typica.text.tekken import fix_mistral_regex


def load_tokenizer(model: str, *, dummy: bool = False) -> PreTrainedTokenizerFast:
    """With `dummy`, a folder that holds a config alone gets a token for each byte."""
    if dummy and Path(model).is_dir() and not any(Path(model).glob("tokenizer*")):
        return byte_tokenizer()
    drop_handled_warnings()
    with explained_failures(model):
        _refuse_tekken_alone(model)
        # Where mistral-common is installed, transformers would prefer its tokenizer, which has no backend.
        tokenizer = AutoTokenizer.from_pretrained(
            model, trust_remote_code=False, mistral_format=False
        )
        # Given no files, transformers makes up a tokenizer that has nothing but its special tokens.
        if not isinstance(tokenizer, PreTrainedTokenizerFast) or len(tokenizer) <= len(
            tokenizer.all_special_ids
        ):
            raise TypicaError(
                f"{model} has no tokenizer that Typica can use: it needs a tokenizer.json."
            )
        if _loses_spaces(tokenizer):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    fix_mistral_regex(tokenizer)
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _refuse_tekken_alone(model: str) -> None:
    """transformers would convert it into a tokenizer with no BOS, no EOS and no chat template."""
    if not find_file(model, "tokenizer.json") and find_file(model, "tekken.json"):
        raise TypicaError(
            f"{model} has its tokenizer only as tekken.json, which Typica cannot read: it needs the "
            "tokenizer.json and tokenizer_config.json of the model in transformers' format."
        )


def _loses_spaces(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Some versions of transformers obey a wrong `tokenizer_class`, and not the rules in tokenizer.json."""
    backend = tokenizer.backend_tokenizer
    return (
        " "
        not in backend.decode(
            backend.encode("a b", add_special_tokens=False).ids
        ).strip()
    )


def byte_tokenizer() -> PreTrainedTokenizerFast:
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(
        models.BPE({symbol: token for token, symbol in enumerate(symbols)}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
