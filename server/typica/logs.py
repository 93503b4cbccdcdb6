"""Sets up logging, in the same way for the API process and the engine process."""

import logging

from huggingface_hub.utils import logging as hub_logging

# transformers' warnings about a checkpoint reach the operator, except those that Typica
# acts on itself. For each logger, this names the function whose warnings are dropped.
_HANDLED_WARNINGS = {
    # This function reports missing and unused tensors.
    "transformers.modeling_utils": "log_state_dict_report",
    "transformers.tokenization_utils_tokenizers": "_patch_mistral_regex",
}


def configure_logging() -> None:
    """Sets the format and level of Typica's log, and quiets the libraries' logs."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("typica").setLevel(logging.INFO)
    # The hub warns of retries and rate limits. We can do without those warnings, since
    # a download that fails reaches us as an exception.
    hub_logging.set_verbosity_error()
    drop_handled_warnings()


def drop_handled_warnings() -> None:
    """Silences transformers' warnings about problems that Typica handles itself."""
    for name in _HANDLED_WARNINGS:
        logging.getLogger(name).addFilter(_is_unhandled)


def _is_unhandled(record: logging.LogRecord) -> bool:
    return record.funcName != _HANDLED_WARNINGS[record.name]
