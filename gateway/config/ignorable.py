"""Which body fields IGNORE_FIELDS may name."""

from gateway.config import values

# Without one of these a call would answer another question, answer in another form, or lose the
# isolation that its caller asked for.
_ESSENTIAL = (
    # The model.
    "model models lora lora_path adapter_id provider",
    # The items, and what they are judged against.
    "input inputs texts prompt suffix messages content contents requests instances images",
    "query queries documents items text_1 text_2 data_1 data_2 prompt_embeds",
    # The instructions.
    "system system_instruction instructions instruction prompt_name title",
    "chat_template chat_template_kwargs add_generation_prompt continue_final_message",
    "tools tool_choice functions function_call mcp_servers web_search_options",
    "parallel_tool_calls max_tool_calls data_sources search_parameters plugins instruct",
    "reasoning reasoning_effort thinking think verbosity",
    "safe_prompt safety_settings context_management",
    # The form of the answer.
    "stream stream_options response_format text format output_config output_format modalities",
    "audio include echo n best_of logprobs top_logprobs prompt_logprobs top_n return_documents",
    "structured_outputs grammar json_schema regex guided_json guided_choice guided_regex",
    "guided_grammar allowed_token_ids bad_words logit_bias",
    # Its limits, and how it is sampled.
    "max_tokens max_completion_tokens max_output_tokens min_tokens n_predict",
    "stop stop_sequences stop_token_ids options generation_config sampling_params",
    "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty",
    "parameters max_new_tokens ignore_eos use_beam_search length_penalty skip_special_tokens",
    # Vectors and scores.
    "dimensions output_dimension output_dimensionality output_dtype encoding_format embed_dtype",
    "embedding_types input_type task task_type normalize late_chunking embed_content_config",
    "truncate truncation truncation_direction truncation_side truncate_prompt_tokens",
    "max_tokens_per_doc max_tokens_per_query add_special_tokens raw_scores use_activation",
    "normalized embd_normalize embedding_type endianness modality activation auto_truncate",
    # State and isolation.
    "previous_response_id conversation background container cached_content",
    "cache_salt extra_key inference_geo",
)


def _folded(name: str) -> str:
    """Google's APIs take a name in snake case or camel case, and Go servers in any case."""
    return name.replace("_", "").lower()


_FOLDED = frozenset(_folded(name) for line in _ESSENTIAL for name in line.split())


def may_ignore(name: str) -> bool:
    """False for a field that is known to shape or isolate the answer."""
    return _folded(name) not in _FOLDED


def is_field_name(name: str) -> bool:
    return name.replace("-", "_").isidentifier()


def _parse(text: str) -> frozenset[str]:
    names: tuple[str, ...] = values.NAMES.parse(text)
    for name in names:
        if not is_field_name(name):
            raise values.Refused(f"{name!r} is not the name of one top-level field")
        if not may_ignore(name):
            raise values.Refused(f"{name} shapes or isolates the answer, so it cannot be left out")
    return frozenset(names)


FIELD_NAMES = values.Kind(
    "top-level field names separated by commas, but none that shapes the answer", _parse
)
