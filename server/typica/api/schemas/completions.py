"""The body of a request to /v1/completions."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from typica.api.schemas.generation import MAX_LOGPROBS, GenerationBody, TokenCount
from typica.sampling.params import Strings, TokenIds, aliases

# The tags are in brackets, so that error messages can leave them out.
_Text = Annotated[str, Tag("[text]")]
_Ids = Annotated[TokenIds, Tag("[ids]")]
_Texts = Annotated[Strings, Tag("[texts]")]
_IdLists = Annotated[list[TokenIds], Field(fail_fast=True), Tag("[id lists]")]


def _tag_of_one_prompt(prompt: Any) -> str:
    return "[ids]" if isinstance(prompt, list) else "[text]"


def _tag_of_prompts(prompt: Any) -> str:
    """Tells the forms of `prompt` apart by its first item.

    Trying each form in turn on a long, invalid list takes gigabytes.
    """
    if not isinstance(prompt, list):
        return "[text]"
    match prompt:
        case [str(), *_]:
            return "[texts]"
        case [list(), *_]:
            return "[id lists]"
    return "[ids]"


OnePrompt = Annotated[_Text | _Ids, Discriminator(_tag_of_one_prompt)]
Prompts = Annotated[_Text | _Ids | _Texts | _IdLists, Discriminator(_tag_of_prompts)]


class CompletionBody(GenerationBody):
    """A request to continue one prompt, or several."""

    prompt: Prompts
    """Text, token ids, or a list of either. Special tokens in text are read as such."""
    max_tokens: TokenCount = Field(
        16,
        **aliases(
            "max_tokens",
            "max_new_tokens",
            "max_completion_tokens",
            "n_predict",
            "num_predict",
            "max_length",
            "max_output_tokens",
        ),
    )
    """The most tokens in a reply. The end of the context also ends it; -1 and -2 leave
    only that."""
    echo: bool = False
    """Start the reply with the prompt, scored too if `logprobs` is set."""
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    """Report each token's log-probability, and those of this many alternatives."""
    add_bos_token: bool = Field(True, **aliases("add_bos_token", "add_special_tokens"))
    """Start a text prompt with BOS, if the tokenizer or the chat template does so."""

    @property
    def logprob_alternatives(self) -> int | None:
        return self.logprobs

    def prompt_list(self) -> list[str | list[int]]:
        """Returns the prompts as a list, even if there is only one."""
        prompt: Any = self.prompt
        is_single = _tag_of_prompts(prompt) in ("[text]", "[ids]")
        return [prompt] if is_single else prompt
