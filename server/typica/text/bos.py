"""Finds out from a chat template whether its model expects a BOS token.

Some tokenizers add no BOS (beginning of sequence) themselves, and leave it to the chat
template. A plain completion for such a model needs the token all the same.
"""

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
    """Says whether the chat template puts BOS at the start of a conversation.

    A BOS that opens every turn, such as SmolLM2's `<|im_start|>`, does not count: it
    marks a turn, and not the start of the text.
    """
    bos = tokenizer.bos_token
    if not bos:
        return False
    try:
        output = tokenizer.apply_chat_template(
            _CONVERSATION, chat_template=template, tokenize=False
        )
    except Exception:
        # There may be no template, and a template can raise anything.
        return False
    rendered = str(output)
    if not rendered.lstrip().startswith(bos):
        return False

    _, _, after_question = rendered.partition(_QUESTION)
    between_turns, _, _ = after_question.partition(_ANSWER)
    _, _, after_last_turn = rendered.partition(_FOLLOW_UP)
    # A BOS that is also EOS stands between turns because it closes them. It then
    # follows the last turn too.
    opens_every_turn = between_turns.count(bos) > after_last_turn.count(bos)
    return not opens_every_turn
