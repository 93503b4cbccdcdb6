"""Asks llguidance, with a token for each byte, what a grammar allows."""

from llguidance import LLMatcher, LLTokenizer

from typica.grammars import ReplyGrammarBuilder
from typica.text.tokenizer import byte_tokenizer

END = 256
TOKENIZER = byte_tokenizer()
TOKENIZER.add_tokens(["</think>", "<think>"], special_tokens=True)
TRIE = LLTokenizer(TOKENIZER.backend_tokenizer.to_str(), 259, [END])


def matcher_of(rules):
    grammar = ReplyGrammarBuilder({})
    grammar.allow(rules)
    matcher = LLMatcher(TRIE, grammar.source(), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, text):
    """Goes by the masks, as a reply does."""
    matcher = matcher.deep_copy()
    for token in [*TOKENIZER.encode(text, add_special_tokens=False), END]:
        allowed = matcher.compute_logit_bias()
        assert not matcher.is_error(), matcher.get_error()
        if not allowed[token]:
            return False
        matcher.consume_token(token)
    return True


def draw(matcher, chance, eager=b""):
    """Draws a random reply. To end soon, it takes half its chances at `eager` bytes."""
    matcher = matcher.deep_copy()
    favourites = TRIE.greedy_tokenize(eager.decode())
    tokens = []
    while True:
        mask = matcher.compute_logit_bias()
        assert not matcher.is_error(), matcher.get_error()
        allowed = [token for token in range(END + 1) if mask[token]]
        preferred = [token for token in favourites if mask[token]]
        token = chance.choice(
            preferred if preferred and chance.random() < 0.5 else allowed
        )
        if token == END:
            return TRIE.decode_str(tokens)
        matcher.consume_token(token)
        tokens.append(token)
