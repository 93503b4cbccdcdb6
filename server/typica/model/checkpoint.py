"""What is known of a checkpoint before its weights are read."""

from dataclasses import dataclass
from typing import Any, Self

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME

from typica.gguf_files.model_file import GgufFile
from typica.gguf_files.tokens import TokenList
from typica.load_errors import explained_failures, find_file
from typica.model.gguf.config import read_config


@dataclass(frozen=True)
class Checkpoint:
    """A folder, a GGUF file or a model on the hub, with its config."""

    name: str
    config: PreTrainedConfig
    end_ids: frozenset[int]  # the tokens that end a reply
    is_dummy: bool = False  # whether random weights are to stand in for its own
    gguf: GgufFile | None = None

    @classmethod
    def open(cls, name: str, *, is_dummy: bool = False) -> Self:
        with explained_failures(name):
            gguf = GgufFile.find(name)
            if gguf:
                end_ids = TokenList(gguf.metadata).end_ids()
                return cls(name, read_config(gguf), end_ids, is_dummy, gguf)
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            configs = [config, config.get_text_config()]
            # Only its end tokens are read. Its sampling settings would apply unseen.
            if not is_dummy and find_file(name, GENERATION_CONFIG_NAME):
                configs.append(GenerationConfig.from_pretrained(name))
        end_ids = frozenset(token for part in configs for token in _end_ids_in(part))
        return cls(name, config, end_ids, is_dummy)

    @property
    def quantization(self) -> dict[str, Any] | None:
        """The config's account of how the weights are quantized, if they are."""
        for part in (self.config, self.config.get_text_config()):
            for field in ("quantization_config", "compression_config"):
                settings = getattr(part, field, None)
                if settings:
                    return settings
        return None

    @property
    def may_be_tied(self) -> bool:
        """Whether the config lets the embedding table serve as the head."""
        configs = [self.config, self.config.get_text_config()]
        return any(getattr(part, "tie_word_embeddings", False) for part in configs)


def _end_ids_in(config: object) -> list[int]:
    named = getattr(config, "eos_token_id", None)
    return [named] if isinstance(named, int) else list(named or ())
