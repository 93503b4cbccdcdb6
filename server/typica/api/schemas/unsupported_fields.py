"""Lists other servers' request fields that Typica does not implement.

Such a field is accepted at an *off value*, at which it would do nothing. Some of them
are Typica's own fields on another route.
"""

from typing import Any

_OFF_AT_ZERO = [
    "dry_early_exit_match_len",
    "dry_max_ngram",
    "dry_max_occurrences",
    "eps_cutoff",
    "epsilon_cutoff",
    "eta_cutoff",
    "min_length",
    "mirostat",
    "mirostat_mode",
    "n_indent",
    "n_probs",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "repetition_decay",
    "skew",
    "smoothing_factor",
    "top_logprobs",
    "top_logprobs_num",
]
_OFF_AT_ONE = [
    "best_of",
    "cfg_scale",
    "encoder_repetition_penalty",
    "guidance_scale",
    "length_penalty",
    "max_temp",
    "min_temp",
    "num_beams",
    "num_return_sequences",
    "tfs",
    "tfs_z",
]
_OFF_WHEN_FALSE = [
    "add_special_tokens",
    "auto_max_new_tokens",
    "continue_",
    "dynatemp",
    "echo",
    "enable_deepconf",
    "enable_thinking",
    "frmtadsnsp",
    "frmtrmblln",
    "frmtrmspch",
    "frmttriminc",
    "grammar_lazy",
    "grammar_retain_state",
    "post_sampling_probs",
    "raw",
    "render_special",
    "replace_instruct_placeholders",
    "return_hidden_states",
    "return_logprob",
    "return_routed_experts",
    "return_token_ids",
    "return_tokens",
    "return_tokens_as_token_ids",
    "singleline",
    "thinking_forced_open",
    "token_healing",
    "use_beam_search",
]
_OFF_WHEN_TRUE = [
    "do_sample",
    "parse_tool_calls",
    "separate_reasoning",
    "stream_reasoning",
    "think",
    "trim_stop",
]
_STRINGS = [
    "character",
    "chat_instruct_command",
    "chat_template",
    "chat_template_str",
    "context",
    "custom_logit_processor",
    "format",
    "greeting",
    "guided_whitespace_pattern",
    "input_prefix",
    "input_suffix",
    "instruction_template",
    "instruction_template_str",
    "lora_path",
    "memory",
    "negative_prompt",
    "preset",
    "prompt_embeds",
    "prompt_template",
    "response_prefix",
    "stop_regex",
    "structural_tag",
    "suffix",
    "system",
    "template",
    "user_bio",
]
_LISTS = [
    "allowed_token_ids",
    "allowed_tokens",
    "bad_words",
    "banned_tokens",
    "documents",
    "functions",
    "grammar_triggers",
    "image_data",
    "images",
    "logits_processors",
    "logprob_token_ids",
    "lora",
    "plugins",
    "response_fields",
    "sampler_order",
    "sampler_priority",
    "samplers",
    "token_ban_ranges",
    "tools",
    "transforms",
]
_OBJECTS = [
    "audio",
    "chat_template_kwargs",
    "custom_params",
    "json_schema",
    "kv_transfer_params",
    "options",
    "repetition_detection",
    "structured_outputs",
    "vllm_xargs",
    "web_search_options",
]
_OFF_WHEN_NULL = ["prompt_logprobs", "truncate_prompt_tokens"]
_THINKING_BUDGETS = [
    "max_thinking_tokens",
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget",
    "thinking_budget_tokens",
    "thinking_token_budget",
]

# Each field maps to its off values. A refusal advises the first.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF_AT_ZERO, (0,)),
    **dict.fromkeys(_OFF_AT_ONE, (1,)),
    **dict.fromkeys(_OFF_WHEN_FALSE, (False,)),
    **dict.fromkeys(_OFF_WHEN_TRUE, (True,)),
    **dict.fromkeys(_STRINGS, ("", [], {})),
    **dict.fromkeys(_LISTS, ([], "", {})),
    **dict.fromkeys(_OBJECTS, ({}, "", [])),
    **dict.fromkeys(_OFF_WHEN_NULL, (None, "", [], {})),
    **dict.fromkeys(_THINKING_BUDGETS, (-1,)),
    "thinking": (False, {"type": "disabled"}),
    "reasoning": (False, {}, {"enabled": False}, {"effort": "none"}),
    "reasoning_effort": ("none", ""),
    "reasoning_format": ("auto", "deepseek"),
    "logprobs_mode": ("raw_logprobs",),
    "verbosity": ("medium",),
    "mode": ("instruct",),
    "top_h": (1, 0),
    "t_max_predict_ms": (0, -1),
    "min_keep": (0, 1),
    "rep_pen_slope": (1, 0),
    "n_predict": (-1, -2),
    "num_predict": (-1, -2),
    "adaptive_target": (-0.01, -1),
    "function_call": ("none",),
    "modalities": (["text"],),
}

# These change nothing, or only go with an option above. They are listed so that none
# is taken for a typo.
IGNORED = frozenset(
    [
        "adaptive_decay",
        "api_server",
        "api_type",
        "dynatemp_mode",
        "early_stopping",
        "include_reasoning",
        "max_tokens_second",
        "mirostat_eta",
        "mirostat_tau",
        "smoothing_curve",
        "spaces_between_special_tokens",
        "truncation_length",
        "user",
    ]
)


def is_off(name: str, fields: dict[str, Any]) -> bool:
    """Tells whether the unsupported option `name` would do nothing in this request.

    That is so at an off value, and where the other fields leave it nothing to do.
    """
    value = fields[name]
    if value in UNSUPPORTED[name]:
        return True
    match name:
        case "adaptive_target":
            return isinstance(value, int | float) and value < 0
        case "best_of":
            return value == fields.get("n")
        case "n_predict" | "num_predict":
            limits = (fields.get("max_tokens"), fields.get("max_completion_tokens"))
            return value in limits
        case "n_probs":
            return value == fields.get("top_logprobs", fields.get("logprobs"))
        case "do_sample":
            return fields.get("temperature") == 0
        case "rep_pen_slope":
            return not fields.get("rep_pen_range")
        case "dry_max_occurrences" | "dry_early_exit_match_len":
            return not fields.get("dry_multiplier")
        case "dynatemp":
            switches = (fields.get("dynamic_temperature"), fields.get("dynatemp_range"))
            return any(switches)
        case "min_temp" | "max_temp":
            is_switched_off = fields.get("dynatemp") is False
            return is_switched_off or fields.get("min_temp") == fields.get("max_temp")
    return False
