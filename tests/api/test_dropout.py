"""BPE-dropout per request."""

from concurrent.futures import ThreadPoolExecutor

from tests.models import SMOL
from typica import BPEDropout
from typica.text.tokenizer import load_tokenizer

TEXT = (
    "The unremarkable ferryman whistled<|im_end|> something altogether unrecognisable."
)


def test_the_server_agrees_with_the_library_under_concurrent_use(smol):
    library = BPEDropout(load_tokenizer(SMOL))
    cases = [(p, seed) for p in (0, 0.1, 0.5, 1) for seed in range(6)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(
            pool.map(
                lambda case: smol.ok(
                    "/tokenize", prompt=TEXT, bpe_dropout=case[0], seed=case[1]
                ),
                cases,
            )
        )
    for (p, seed), reply in zip(cases, replies, strict=True):
        assert reply["tokens"] == library.encode(TEXT, p, seed=seed)
        assert (
            "".join(reply["pieces"])
            == smol.ok("/detokenize", tokens=reply["tokens"])["prompt"]
            == TEXT
        )
        assert "<|im_end|>" in reply["pieces"]


def test_each_choice_has_its_own_segmentation_and_usage_counts_them_all(smol):
    fields = {"prompt": TEXT, "bpe_dropout": 0.3, "seed": 9}
    reply = smol.ok(
        "/v1/completions", n=3, echo=True, logprobs=0, max_tokens=0, **fields
    )
    pieces = [tuple(choice["logprobs"]["tokens"]) for choice in reply["choices"]]
    assert (
        len(set(pieces)) == 3
        and list(pieces[0]) == smol.ok("/tokenize", **fields)["pieces"]
    )
    assert reply["usage"]["prompt_tokens"] == sum(map(len, pieces))


def test_the_context_limit_counts_the_tokens_really_run(smol):
    error = smol.refusal("/v1/completions", prompt=" ferryman" * 1000, bpe_dropout=1)
    assert (
        error["code"] == "context_length_exceeded" and "9000 tokens" in error["message"]
    )
