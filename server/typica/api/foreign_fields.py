"""Other servers' request fields that we do not implement, and when each of them does nothing."""

from typing import Any

# Each has the values at which it does nothing. A refusal advises the first. Some are ours on another route.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        [
            *(
                "mirostat",
                "mirostat_mode",
                "eta_cutoff",
                "epsilon_cutoff",
                "eps_cutoff",
                "smoothing_factor",
            ),
            *(
                "no_repeat_ngram_size",
                "penalty_alpha",
                "min_length",
                "top_logprobs",
                "dry_max_ngram",
            ),
            *("repetition_decay", "skew", "n_probs", "n_indent", "top_logprobs_num"),
            *("dry_max_occurrences", "dry_early_exit_match_len"),
        ],
        (0,),
    ),
    **dict.fromkeys(
        [
            *(
                "tfs",
                "tfs_z",
                "best_of",
                "num_beams",
                "length_penalty",
                "guidance_scale",
                "cfg_scale",
            ),
            *(
                "encoder_repetition_penalty",
                "min_temp",
                "max_temp",
                "num_return_sequences",
            ),
        ],
        (1,),
    ),
    **dict.fromkeys(
        [
            *(
                "use_beam_search",
                "echo",
                "post_sampling_probs",
                "token_healing",
                "grammar_lazy",
                "dynatemp",
            ),
            *(
                "return_token_ids",
                "return_tokens",
                "return_tokens_as_token_ids",
                "return_logprob",
            ),
            *(
                "return_hidden_states",
                "return_routed_experts",
                "enable_deepconf",
                "auto_max_new_tokens",
            ),
            *(
                "render_special",
                "grammar_retain_state",
                "replace_instruct_placeholders",
                "singleline",
            ),
            *(
                "frmtadsnsp",
                "frmtrmblln",
                "frmtrmspch",
                "frmttriminc",
                "continue_",
                "thinking_forced_open",
            ),
            *("enable_thinking", "add_special_tokens", "raw"),
        ],
        (False,),
    ),
    **dict.fromkeys(
        [
            "do_sample",
            "think",
            "trim_stop",
            "separate_reasoning",
            "stream_reasoning",
            "parse_tool_calls",
        ],
        (True,),
    ),
    **dict.fromkeys(
        [
            *(
                "suffix",
                "negative_prompt",
                "chat_template",
                "format",
                "template",
                "system",
                "memory",
            ),
            *(
                "stop_regex",
                "structural_tag",
                "guided_whitespace_pattern",
                "custom_logit_processor",
            ),
            *(
                "lora_path",
                "prompt_embeds",
                "input_prefix",
                "input_suffix",
                "response_prefix",
                "preset",
            ),
            *(
                "prompt_template",
                "instruction_template",
                "instruction_template_str",
                "chat_template_str",
            ),
            *("chat_instruct_command", "character", "context", "greeting", "user_bio"),
        ],
        ("", [], {}),
    ),
    **dict.fromkeys(
        [
            *(
                "sampler_priority",
                "sampler_order",
                "samplers",
                "bad_words",
                "allowed_token_ids",
            ),
            *(
                "allowed_tokens",
                "banned_tokens",
                "token_ban_ranges",
                "functions",
                "tools",
                "documents",
            ),
            *(
                "logits_processors",
                "logprob_token_ids",
                "lora",
                "grammar_triggers",
                "response_fields",
            ),
            *("images", "image_data", "transforms", "plugins"),
        ],
        ([], "", {}),
    ),
    **dict.fromkeys(
        [
            *(
                "json_schema",
                "structured_outputs",
                "audio",
                "web_search_options",
                "options",
                "vllm_xargs",
            ),
            *(
                "repetition_detection",
                "custom_params",
                "kv_transfer_params",
                "chat_template_kwargs",
            ),
        ],
        ({}, "", []),
    ),
    **dict.fromkeys(["prompt_logprobs", "truncate_prompt_tokens"], (None, "", [], {})),
    **dict.fromkeys(
        [
            *(
                "thinking_budget",
                "thinking_token_budget",
                "thinking_budget_tokens",
                "max_thinking_tokens",
            ),
            *("reasoning_budget", "reasoning_budget_tokens"),
        ],
        (-1,),
    ),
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

# These change nothing, or only go with an option above. They are listed so that none passes for a slip.
IGNORED = frozenset(
    {
        *("mirostat_tau", "mirostat_eta", "smoothing_curve", "adaptive_decay"),
        *(
            "spaces_between_special_tokens",
            "early_stopping",
            "include_reasoning",
            "max_tokens_second",
        ),
        *("truncation_length", "api_type", "api_server", "user", "dynatemp_mode"),
    }
)


def is_off(name: str, fields: dict[str, Any]) -> bool:
    """An option is also off where the request's other fields leave it nothing to do."""
    value = fields[name]
    if value in UNSUPPORTED[name]:
        return True
    match name:
        case "adaptive_target":
            return isinstance(value, int | float) and value < 0
        case "best_of":
            return value == fields.get("n")
        case "n_predict" | "num_predict":
            return value in (
                fields.get("max_tokens"),
                fields.get("max_completion_tokens"),
            )
        case "n_probs":
            return value == fields.get("top_logprobs", fields.get("logprobs"))
        case "do_sample":
            return fields.get("temperature") == 0
        case "rep_pen_slope":
            return not fields.get("rep_pen_range")
        case "dry_max_occurrences" | "dry_early_exit_match_len":
            return not fields.get("dry_multiplier")
        case "dynatemp":
            return bool(
                fields.get("dynamic_temperature") or fields.get("dynatemp_range")
            )
        case "min_temp" | "max_temp":
            is_switched_off = fields.get("dynatemp") is False
            return is_switched_off or fields.get("min_temp") == fields.get("max_temp")
    return False
