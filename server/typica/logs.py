"""Logging, set up alike in both processes."""

import logging

from huggingface_hub.utils import logging as hub_logging

# transformers' warnings about a checkpoint reach the operator, but for those that Typica acts on itself.
_HANDLED_WARNINGS = {
    "transformers.modeling_utils": "log_state_dict_report",  # missing and unused tensors
    "transformers.tokenization_utils_tokenizers": "_patch_mistral_regex",
}


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("typica").setLevel(logging.INFO)
    # The hub warns of retries and of rate limits, and a download that fails reaches us as an exception.
    hub_logging.set_verbosity_error()
    drop_handled_warnings()


def drop_handled_warnings() -> None:
    for name in _HANDLED_WARNINGS:
        logging.getLogger(name).addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return record.funcName != _HANDLED_WARNINGS[record.name]
