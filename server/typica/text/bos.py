"""Finds out whether a model expects BOS, where its tokenizer leaves that token to the chat template."""

from transformers import PreTrainedTokenizerFast

_QUESTION = "typica-question"
_ANSWER = "typica-answer"
_FOLLOW_UP = "typica-follow-up"
_CONVERSATION = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
]


def template_starts_with_bos(
    tokenizer: PreTrainedTokenizerFast, template: str | None = None
) -> bool:
    """A token that opens every turn, such as SmolLM2's `<|im_start|>`, marks a turn and does not count."""
    bos = tokenizer.bos_token
    if not bos:
        return False
    try:
        rendered = str(
            tokenizer.apply_chat_template(
                _CONVERSATION, chat_template=template, tokenize=False
            )
        )
    except (
        Exception
    ):  # there may be no template, and one that there is can raise anything
        return False
    between_turns = rendered.partition(_QUESTION)[2].partition(_ANSWER)[0]
    # Where BOS is also EOS it stands between turns because it closes them, and so follows the last too.
    after_last_turn = rendered.partition(_FOLLOW_UP)[2]
    opens_every_turn = between_turns.count(bos) > after_last_turn.count(bos)
    return rendered.lstrip().startswith(bos) and not opens_every_turn
