"""Builds the tokenizer of a GGUF file, with its special tokens and chat template."""

import logging

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from typica.errors import TypicaError
from typica.gguf_files.errors import quoted
from typica.gguf_files.metadata import Metadata
from typica.gguf_files.model_file import GgufFile
from typica.gguf_files.tokens import TokenList
from typica.text.gguf.sentencepiece import sentencepiece_backend
from typica.text.gguf.splitting import SPLITTINGS, Splitting

logger = logging.getLogger(__name__)

_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
# Phi-3's other added tokens swallow the white space after them, and no key says so.
_PHI3_TOKENS_THAT_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")


def gguf_tokenizer(file: GgufFile) -> PreTrainedTokenizerFast:
    tokens = TokenList(file.metadata)
    if not tokens.pieces:
        raise _unusable(file, "no tokenizer")
    vocab = _vocab(tokens)
    if tokens.is_sentencepiece:
        backend = sentencepiece_backend(tokens, vocab)
        adds_bos = True
    elif tokens.model == "gpt2":
        splitting = _splitting(file, tokens)
        backend = _byte_level_backend(tokens, vocab, splitting)
        adds_bos = splitting.adds_bos
    else:
        raise _unusable(file, f"the unknown kind of tokenizer {quoted(tokens.model)}")
    backend.add_tokens(_added_tokens(file, tokens, vocab))

    named = {
        name: backend.id_to_token(token)
        for name, role in _ROLES.items()
        if (token := tokens.id_of(role)) is not None
    }
    adds_bos = tokens.settings.flag("add_bos_token", adds_bos)
    adds_eos = tokens.settings.flag("add_eos_token", False)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        add_bos_token=adds_bos and "bos_token" in named,
        add_eos_token=adds_eos and "eos_token" in named,
        chat_template=_chat_template(file.metadata.section("tokenizer")),
        **named,
    )


def _unusable(file: GgufFile, what: str) -> TypicaError:
    return TypicaError(
        f"{file.name} has {what}: name the original model with --tokenizer."
    )


def _vocab(tokens: TokenList) -> dict[str, int]:
    """Leaves out the fillers that pad the list to the rows of the embeddings."""
    count = len(tokens.pieces)
    while count and tokens.types[count - 1] == TokenType.UNUSED:
        count -= 1
    vocab: dict[str, int] = {}
    for token, piece in enumerate(tokens.pieces[:count]):
        has_own_spelling = piece and piece not in vocab
        vocab[piece if has_own_spelling else f"[EMPTY_{token}]"] = token
    return vocab


def _splitting(file: GgufFile, tokens: TokenList) -> Splitting:
    name = tokens.settings.text("pre", "")
    if not name:
        logger.warning(
            "%s names no pre-tokenizer, so text may be split as the model never saw "
            "it: name the original model with --tokenizer",
            file.name,
        )
        return SPLITTINGS["default"]
    if name not in SPLITTINGS:
        raise _unusable(file, f"the unknown pre-tokenizer {quoted(name)}")
    return SPLITTINGS[name]


def _byte_level_backend(
    tokens: TokenList, vocab: dict[str, int], splitting: Splitting
) -> Tokenizer:
    merges = []
    for merge in tokens.settings.texts("merges", []):
        left, _, right = merge.partition(" ")
        if left not in vocab or right not in vocab or left + right not in vocab:
            fault = f"has {quoted(merge)}, which is not made of tokens"
            raise tokens.settings.refusal("merges", fault)
        merges.append((left, right))
    model = models.BPE(vocab, merges, ignore_merges=splitting.ignores_merges)
    backend = Tokenizer(model)
    if tokens.settings.flag("normalizer.nfc", False):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = splitting.pre_tokenizer()
    backend.decoder = decoders.ByteLevel()
    return backend


def _added_tokens(
    file: GgufFile, tokens: TokenList, vocab: dict[str, int]
) -> list[AddedToken]:
    """Returns the tokens that are found in a text before it is split or merged."""
    is_phi3 = file.architecture == "phi3" and tokens.is_sentencepiece
    end_ids = tokens.end_ids()
    added = []
    for piece, token in vocab.items():
        token_type = tokens.types[token]
        is_special = token_type in _SPECIAL_TYPES or token in end_ids
        if is_special or token_type == TokenType.USER_DEFINED:
            strips = is_phi3 and piece not in _PHI3_TOKENS_THAT_KEEP_SPACE
            added.append(
                AddedToken(piece, special=is_special, normalized=False, rstrip=strips)
            )
    return added


def _chat_template(settings: Metadata) -> str | dict[str, str] | None:
    """Returns the templates by name if there are several, such as one for tools."""
    default = settings.text("chat_template", "")
    if "chat_templates" not in settings:
        return default or None
    names = settings.texts("chat_templates")
    templates = {name: settings.text(f"chat_template.{name}", "") for name in names}
    return templates | {"default": default} if default else templates
