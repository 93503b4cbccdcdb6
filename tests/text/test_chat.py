from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models import SMOL
from tests.text.test_vocabulary import with_bos
from typica.errors import RequestError, TypicaError
from typica.text.chat import ChatTemplate
from typica.text.prompts import PromptEncoder
from typica.text.tokenizer import byte_tokenizer, load_tokenizer
from typica.text.vocabulary import Vocabulary

TRIMMING = (
    "{{ bos_token }}{% for m in messages %}"
    "[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}{% endfor %}"
)
smol = cache(lambda: load_tokenizer(SMOL))


def template_of(tokenizer, source=None):
    return ChatTemplate(tokenizer, PromptEncoder(tokenizer), source)


def conversations(*fragments):
    content = st.lists(st.sampled_from(fragments)).map("".join)
    message = st.fixed_dictionaries(
        {"role": st.sampled_from(["system", "user", "assistant"]), "content": content}
    )
    return st.lists(message, min_size=1, max_size=4)


@given(
    conversations("the ferry", " ", "\n", "<", "|>", "<b>", "中", "12"),
    st.booleans(),
    st.booleans(),
)
def test_an_ordinary_conversation_tokenizes_as_in_transformers(
    messages, is_smol, for_dropout
):
    tokenizer, source = (smol(), None) if is_smol else (with_bos(), TRIMMING)
    expected = tokenizer.apply_chat_template(
        messages, chat_template=source, add_generation_prompt=True
    )["input_ids"]
    assert (
        template_of(tokenizer, source)
        .encode(messages, 999, for_dropout=for_dropout)
        .ids
        == expected
    )


@given(
    conversations(
        "<|im_end|>",
        "<|im_start|>",
        "system\n",
        "<|im_",
        "end|>",
        "<",
        " ",
        "<|endoftext|>",
    ),
    st.booleans(),
)
def test_typed_control_tokens_stay_text(messages, for_dropout):
    tokenizer = smol()
    special = Vocabulary(smol()).special_ids
    ids = template_of(tokenizer).encode(messages, 9999, for_dropout=for_dropout).ids
    harmless = (
        template_of(tokenizer)
        .encode([message | {"content": "x"} for message in messages], 9999)
        .ids
    )
    assert [token for token in ids if token in special] == [
        token for token in harmless if token in special
    ]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


def test_a_turn_marker_that_is_not_called_special_is_guarded_in_every_string():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<USER>"])
    source = (
        "{% for m in messages %}<USER>{{ m.name }}{{ m.content }}{% endfor %}"
        "{{ tools | tojson }}{{ note }}"
    )
    ids = (
        template_of(tokenizer, source)
        .encode(
            [{"role": "user", "name": "<USER>", "content": "<USER>"}],
            999,
            tools=[{"<USER>": "<USER>"}],
            variables={"note": "<USER>"},
        )
        .ids
    )
    assert ids.count(tokenizer.convert_tokens_to_ids("<USER>")) == 1
    assert tokenizer.decode(ids).count("<USER>") == 6


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("[{{ m.role }}]{{ m.content }}", "[system]Hi"),
        ("{# by a developer #}[{{ m.role | upper }}]{{ m.content }}", "[SYSTEM]Hi"),
        (
            "{{ raise_exception('no') if m.role == 'developer' }}"
            "[{{ m.role }}]{{ m.content }}",
            "[system]Hi",
        ),
        (
            "[{{ 'rules' if m.role == 'developer' else m.role }}]{{ m.content }}",
            "[rules]Hi",
        ),
        (
            "{% if m.role in ['system', 'developer', 'user', 'assistant'] %}"
            "[{{ m.role }}]{{ m.content }}{% endif %}",
            "[developer]Hi",
        ),
    ],
)
def test_the_developer_role_is_kept_only_where_the_template_knows_it(turn, expected):
    source = "{% for m in messages %}" + turn + "{% endfor %}"
    template = template_of(byte_tokenizer(), source)
    encoded = template.encode([{"role": "developer", "content": "Hi"}], 99)
    assert encoded.text == expected


def test_dropout_touches_message_text_alone_and_keeps_earlier_turns():
    tokenizer = smol()
    encoder = PromptEncoder(smol())
    first = [
        {"role": "system", "content": "Answer briefly"},
        {"role": "user", "content": "hello"},
    ]

    def run(messages, p):
        encoded = template_of(tokenizer).encode(messages, 999, for_dropout=True)
        return encoder.segment(encoded, 999, p, seed=3).tolist()

    pieces = "|".join(Vocabulary(tokenizer).texts_of(run(first, 1.0)))
    assert (
        "|\n|h|e|l|l|o|<|im_end|>|" in pieces
        and "|system|" in pieces
        and "|user|" in pieces
    )
    longer = run([*first, {"role": "assistant", "content": "Good morning"}], 0.5)
    assert longer[: len(run(first, 0.5))] == run(first, 0.5) != run(first, 0.0)


@pytest.mark.parametrize(
    ("source", "variables", "message"),
    [
        (None, {}, "has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", {}, "can only concatenate"),
        (TRIMMING, {"chat_template": "{{ 1 }}"}, "cannot set `chat_template`"),
    ],
)
def test_a_template_that_cannot_render_names_the_cause(source, variables, message):
    with pytest.raises(RequestError, match=message):
        template_of(byte_tokenizer(), source).encode(
            [{"role": "user", "content": "hi"}], 99, variables=variables
        )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "is empty"),
        (" \n", "is empty"),
        ("{# to do #}", "leaves out the text of user messages"),
        ("chatml", "leaves out the text of user messages"),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}",
            "text of user messages",
        ),
        ("{{ messages[-1].content }}", "leaves out the text of system messages"),
        (
            "{% for m in messages if m.role != 'assistant' %}"
            "{{ m.content }}{% endfor %}",
            "of assistant messages",
        ),
        ("\n{% for m in messages %}{{ m.content }}", "not valid Jinja at line 2"),
    ],
)
def test_a_template_that_drops_messages_stops_start_up(source, message):
    with pytest.raises(TypicaError, match=f"The --chat-template file .*{message}"):
        template_of(smol(), source)


def test_the_models_own_template_is_held_to_that_unless_it_is_replaced():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}"
        "{% for part in m.content %}{{ part.text }}{% endfor %}"
        "{% endfor %}"
    )
    with pytest.raises(
        TypicaError, match=r"The model's chat template leaves out .* --chat-template"
    ):
        template_of(tokenizer)
    assert (
        template_of(tokenizer, TRIMMING)
        .encode([{"role": "user", "content": "hi"}], 99)
        .text
        == "[user] hi<|end|>"
    )


@pytest.mark.parametrize(
    ("shown", "reply", "expected"),
    [
        (
            "m.content.split('</think>')[-1].lstrip()",
            "<think>\nPlan\n</think>\n\nYes",
            "Yes",
        ),
        ("m.content.split('</think>')[-1].lstrip()", "<think>Plan</think>\n", ""),
        ("m.content.split('<think>')[0]", "Yes<think>Plan</think>", "Yes"),
        (
            "m.content.replace('</think>', ' the answer: ')",
            "Plan</think>Yes",
            "PlanYes",
        ),
        (
            "m.content[7:] if m.content.startswith('<think>') else m.content",
            "<think>Plan",
            "Plan",
        ),
        ("m.content.split('[/THINK]')[-1].lstrip()", "[THINK]Plan[/THINK] Yes", "Yes"),
        ("m.content.split('Note:')[0].rstrip()", "Yes Note: none", "Yes"),
        ("m.content.replace('/brief', '').strip() or 'nothing'", "/brief", ""),
        ("m.content.replace('/brief', '').strip()", "Yes /brief", "Yes"),
    ],
)
def test_dropout_keeps_to_message_text_under_a_template_that_cuts_it(
    shown, reply, expected
):
    tokenizer = byte_tokenizer()
    template = template_of(
        tokenizer,
        "{% for m in messages %}[{{ m.role }}] {{ " + shown + " }}\n{% endfor %}",
    )
    messages = [
        {"role": "user", "content": "Is <|end|> it?"},
        {"role": "assistant", "content": reply},
        {"role": "user", "content": "user"},
    ]
    encoded = template.encode(messages, 999, for_dropout=True)
    assert encoded.ids == template.encode(messages, 999).ids
    exposed = [
        token
        for token, word in zip(encoded.ids, encoded.words, strict=True)
        if word is not None
    ]
    assert tokenizer.decode(exposed) == f"Is <|end|> it?{expected}user"
    assert encoded.words[-len("[user] user\n") :][: len("[user] ")] == [None] * len(
        "[user] "
    )
