"""The fate of each of vLLM's names that has no meaning here. Those that work are ordinary parameters.

A name is accepted if it cannot change an answer. Otherwise it is refused, unless its value asks for nothing.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pagedllm.checks import shown
from pagedllm.errors import UnsupportedError

Class = TypeVar("Class", bound=type)


class Refusal(NamedTuple):
    names: str
    way_out: str
    harmless: tuple[object, ...] = (False,)  # beside None and an empty container


@dataclass(frozen=True)
class Names:
    """Those of one class or method. Names are parted by spaces."""

    accepted: str = ""
    refused: Sequence[Refusal] = ()
    positional: str = ""  # vLLM's order
    _fates: dict[str, Refusal | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._fates.update(dict.fromkeys(self.accepted.split()))
        self._fates.update({name: refusal for refusal in self.refused for name in refusal.names.split()})

    def sift(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` without these names. Raises for one that asks for what pagedllm does not do."""
        for name, value in given.items():
            if (refusal := self._fates.get(name)) is not None and not _is_harmless(value, refusal.harmless):
                asked = f"{name}={shown(value)}" if isinstance(value, str | int | float) else name
                raise UnsupportedError(f"pagedllm does not support vLLM's {asked}. {refusal.way_out}")
        return {name: value for name, value in given.items() if name not in self._fates}


def _is_harmless(value: Any, harmless: tuple[object, ...]) -> bool:
    if isinstance(value, str | dict | list | tuple | set) and not value:
        return True
    return value is None or (isinstance(value, str | int | float) and value in harmless)


def also_takes(names: Names) -> Callable[[Class], Class]:
    """Lets a dataclass be called as vLLM's class is."""
    order = names.positional.split()

    def decorate(kind: Any) -> Any:
        own = kind.__init__

        @functools.wraps(own)
        def initialise(self: Any, *values: Any, **named: Any) -> None:
            placed = dict(zip(order, values, strict=False))
            if len(values) > len(order):
                raise TypeError(f"{kind.__name__} takes at most {len(order)} arguments by position. Name the others.")
            for name in placed.keys() & named.keys():
                raise TypeError(f"{kind.__name__} was given {name} both by position and by name.")
            own(self, **names.sift(placed | named))

        kind.__init__ = initialise
        return kind

    return decorate


_LEAVE_OUT = "Leave it out."
_ONLY_GENERATES = "LLM only generates and scores text. Use sentence-transformers or transformers for other tasks."
_PROCESSORS = 'Use logit_bias or structured_outputs, or model.generate(backend="paged", logits_processor=...).'
_WATERMARKS = 'Use model.generate(backend="paged", watermarking_config=...).'
_QUANTISE = 'Load a quantised checkpoint, or pass transformers\' own in model_kwargs={"quantization_config": ...}.'
_EMBEDDINGS = 'Use model.generate(backend="paged", inputs_embeds=...).'
_TRAIN = "Give LLM a loaded model, and work on that model itself: each call uses its weights as they are."

ENGINE = Names(
    accepted=(
        # Logs, metrics and profiles.
        "aggregate_engine_logging collect_detailed_traces cudagraph_metrics custom_histogram_buckets disable_log_stats "
        "enable_layerwise_nvtx_tracing enable_logging_iteration_details enable_mfu_metrics enable_mm_processor_stats "
        "fail_on_environ_validation jit_monitor_mode jit_monitor_verbose kv_cache_metrics kv_cache_metrics_sample "
        "log_config_file log_level logging_config otlp_traces_endpoint per_request_spec_decode_metrics profiler_config "
        "ray_workers_use_nsight served_model_name show_hidden_metrics_for_version use_tqdm_on_load "
        # When requests run.
        "async_scheduling disable_chunked_mm_input enable_chunked_prefill long_prefill_token_threshold "
        "long_prefill_token_threshold_adaptive max_logprobs max_num_active_seqs max_num_queued_reqs "
        "max_num_queued_tokens max_num_scheduled_tokens num_scheduler_steps prefill_schedule_interval "
        "renderer_num_workers scheduler_reserve_full_isl scheduling_policy shutdown_timeout stream_interval watermark "
        # Which kernels compute the model.
        "all2all_backend attention_backend attention_config compilation_config cudagraph_capture_sizes "
        "disable_cascade_attn enable_flashinfer_autotune gdn_prefill_backend ir_op_priority kda_decode_backend "
        "kda_prefill_backend kernel_config kv_sharing_fast_prefill linear_backend mamba_backend mamba_config "
        "mamba_ssu_algorithm max_cudagraph_capture_size max_seq_len_to_capture mm_encoder_attn_backend moe_backend "
        "optimization_level performance_mode sparse_indexer_topk_backend specialize_active_lora use_fp64_gumbel "
        # How memory and caches are kept.
        "disable_hybrid_kv_cache_manager enable_cumem_allocator enable_mamba_shared_prefix_checkpoint "
        "enable_nccl_comm_suspend enable_sleep_mode kv_offloading_backend mamba_block_size mamba_cache_mode "
        "mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_tensor_ipc "
        "mm_shm_cache_max_object_size_mb prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit "
        "replayssm_buffer_len skip_mm_profiling sleep_mode_offload_cudagraph sleep_preserve_parameter_names "
        "swa_bounded_replay swap_space use_replayssm "
        # How ranks share the work and talk.
        "cp_kv_cache_interleave_size cpu_distributed_timeout_seconds data_parallel_backend dbo_decode_token_threshold "
        "dbo_prefill_token_threshold dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate "
        "disable_custom_all_reduce disable_nccl_for_dp_synchronization distributed_timeout_seconds dp_sync_interval "
        "elastic_ep_max_dp_size enable_batch_sharded_sampling enable_dbo enable_ep_weight_filter enable_eplb "
        "enable_expert_parallel enable_hc_sp enable_shm_tensor_arena eplb_config expert_placement_strategy "
        "fully_sharded_loras master_addr master_port mm_encoder_tp_mode numa_bind numa_bind_cpus numa_bind_nodes "
        "ubatch_size "
        # How files are read.
        "allow_deprecated_quantization enable_mixed_moe_lora_format ignore_patterns max_parallel_loading_workers "
        "mm_device_do_normalize mm_processor_device pt_load_map_location safetensors_load_strategy "
        "safetensors_prefetch_block_size safetensors_prefetch_num_threads "
        # These only tune something that is refused.
        "cpu_offload_params mamba_cache_philox_rounds mm_encoder_fp8_scale_save_margin offload_backend "
        "offload_num_in_group offload_params offload_prefetch_step video_pruning_method "
        # Reasoning is always parted from the answer.
        "reasoning_parser"
    ),
    refused=(
        Refusal("runner task", _ONLY_GENERATES, ("auto", "generate")),
        Refusal("convert", _ONLY_GENERATES, ("auto", "none")),
        Refusal(
            "diffusion_config io_processor_plugin max_lora_cls_labels mm_encoder_only pooler_config", _ONLY_GENERATES
        ),
        Refusal("tokenizer_mode", "Pass the tokenizer itself as tokenizer=.", ("auto", "hf", "slow", "mistral")),
        Refusal(
            "config_format load_format",
            "LLM reads transformers' own files. Load the model with from_pretrained, and give LLM that.",
            ("auto", "hf", "safetensors", "fastsafetensors", "pt", "mistral"),
        ),
        Refusal("model_impl", "The model's code is always transformers'.", ("auto", "vllm", "transformers")),
        Refusal(
            "hf_config_path model_class_overrides model_loader_extra_config model_weights",
            "Load the model with from_pretrained, and give LLM that.",
        ),
        Refusal("quantization_config", _QUANTISE),
        Refusal(
            "cpu_offload_gb offload_group_size",
            "The weights stay on the device. Load a quantised checkpoint, or raise tensor_parallel_size.",
        ),
        Refusal("num_gpu_blocks_override", "Give the pool's size as kv_cache_memory_bytes."),
        Refusal("device_ids", "Choose the devices with CUDA_VISIBLE_DEVICES."),
        Refusal(
            "distributed_executor_backend",
            "LLM starts its own workers on this machine, or uses torchrun's. For a cluster, use pagedllm.ray.",
            ("mp", "uni", "external_launcher"),
        ),
        Refusal("nnodes", "Start the script on each node with torchrun.", (1,)),
        Refusal("node_rank", "Start the script on each node with torchrun."),
        Refusal("data_parallel_size data_parallel_size_local", "Use pagedllm.ray.generate(replicas=...).", (1,)),
        Refusal(
            "data_parallel_address data_parallel_external_lb data_parallel_hybrid_lb data_parallel_rank "
            "data_parallel_multi_port_external_lb data_parallel_rpc_port data_parallel_start_rank enable_elastic_ep "
            "enable_fault_tolerance fault_tolerance_config",
            "Use pagedllm.ray.generate(replicas=...).",
        ),
        Refusal(
            "decode_context_parallel_size prefill_context_parallel_size",
            "Use tensor_parallel_size or pipeline_parallel_size.",
            (1,),
        ),
        Refusal(
            "ec_manager_config ec_transfer_config kv_events_config kv_transfer_config",
            "Pages stay in this process. cpu_offload_kv_bytes keeps more of them, in host memory.",
        ),
        Refusal(
            "disable_sliding_window", "Set the model's own sliding_window in hf_overrides, or lower max_model_len."
        ),
        Refusal("kv_cache_dtype_skip_layers", "kv_cache_dtype holds for every layer. Leave out one or both."),
        Refusal(
            "enable_mamba_cache_stochastic_rounding lora_dtype mamba_cache_dtype mamba_ssm_cache_dtype "
            "mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path",
            "Only dtype and kv_cache_dtype choose a precision. Leave it out.",
            (False, "auto"),
        ),
        Refusal("logprobs_mode", 'Use model.generate(backend="paged", output_scores=True).', ("raw_logprobs",)),
        Refusal(
            "aux_output_config enable_return_routed_experts enable_trace_replay return_sampling_mask",
            "Run transformers' forward on the finished sequence to find such things.",
        ),
        Refusal("logits_processors", _PROCESSORS),
        Refusal("watermark_config", _WATERMARKS),
        Refusal("enable_mm_embeds enable_prompt_embeds", _EMBEDDINGS),
        Refusal(
            "guided_decoding_backend structured_outputs_config",
            "Grammars always run on llguidance. Leave it out.",
            ("auto", "guidance"),
        ),
        Refusal("reasoning_config reasoning_parser_plugin", "Give the tokenizer a response_template, or leave it out."),
        Refusal(
            "default_mm_loras enable_moe_shared_loras enable_tower_connector_lora lora_target_modules",
            "Load the adapter with PEFT, and give LLM that model.",
        ),
        Refusal("interleave_mm_strings media_io_kwargs", "Prepare the images yourself, and pass them to generate."),
        Refusal("video_pruning_rate", 'LLM reads no video. Use model.generate(backend="paged").'),
        Refusal("tokens_only", "Pass skip_tokenizer_init=True."),
        Refusal("weight_transfer_config worker_extension_cls", _TRAIN),
        Refusal("additional_config engram_config scheduler_cls worker_cls", _LEAVE_OUT, ("auto",)),
    ),
)

_ATTENTION = Names(refused=(Refusal("use_non_causal", "Attention is always as the model's config has it."),))


def sift_engine(given: Mapping[str, Any]) -> dict[str, Any]:
    """`attention_config` chooses kernels, but for one key, which changes what a token attends to."""
    if isinstance(attention := given.get("attention_config"), Mapping):
        _ATTENTION.sift(attention)
    return ENGINE.sift(given)


CALL = Names(
    accepted="priority",
    refused=(
        Refusal("chat_template_content_format", "Leave it out: the template is run to see which it reads.", ("auto",)),
        Refusal("prompt_token_ids", "Pass TokensPrompt(prompt_token_ids=...) as the prompt."),
        Refusal("guided_options_request", "Pass SamplingParams(structured_outputs=...)."),
    ),
)

PROMPT = Names(
    accepted="media_io_kwargs multi_modal_uuids prompt_token_offsets",
    refused=(
        Refusal("prompt_embeds prompt_is_token_ids", _EMBEDDINGS),
        Refusal("decoder_prompt encoder_prompt token_type_ids", _ONLY_GENERATES),
    ),
)

TOKENIZATION = Names(
    accepted="needs_detokenization",
    refused=(
        Refusal(
            "do_lower_case pad_prompt_tokens padding",
            "Tokenise the text yourself, and pass a TokensPrompt.",
            (False, "do_not_pad"),
        ),
    ),
)

SAMPLING = Names(
    accepted=(
        "flat_logprobs output_kind output_text_buffer_length routed_experts_prompt_start skip_clone "
        "skip_reading_prefix_cache stream_interval"
    ),
    refused=(
        Refusal("best_of", "Ask for n answers with logprobs=0, and compare their cumulative_logprob.", (1,)),
        Refusal("use_beam_search", "Call LLM.beam_search."),
        Refusal("guided_decoding", "Pass structured_outputs=StructuredOutputsParams(...)."),
        Refusal("truncate_prompt_tokens", 'Call with tokenization_kwargs={"truncate_prompt_tokens": ...}.'),
        Refusal("extra_args logits_processors", _PROCESSORS),
        Refusal("watermarking", _WATERMARKS),
        Refusal("logprob_token_ids", "Pass logprobs=-1, or call LLM.loglikelihood."),
        Refusal("prompt_logprob_start prompt_logprob_token_ids", "Pass prompt_logprobs=-1, or call LLM.loglikelihood."),
        Refusal("trace_decode_token_ids", "Put the tokens in the prompt, and pass prompt_logprobs=0."),
        Refusal("thinking_token_budget", "Use max_tokens, or chat with enable_thinking=False.", (-1,)),
        Refusal("repetition_detection", "Use no_repeat_ngram_size, or close a stream that repeats itself."),
    ),
    positional=(
        "n presence_penalty frequency_penalty repetition_penalty temperature watermarking top_p top_k min_p seed stop "
        "stop_token_ids ignore_eos max_tokens min_tokens logprobs prompt_logprobs"
    ),
)

STRUCTURE = Names(
    accepted="disable_any_whitespace",  # JSON always has one layout
    refused=(
        Refusal("disable_additional_properties", 'Put "additionalProperties": false in the schema.'),
        Refusal(
            "whitespace_pattern", 'JSON is always written as {"a": 1, "b": 2}. For another layout, give a grammar.'
        ),
        Refusal("structural_tag", "Give chat the tools, or give a grammar."),
    ),
    positional=(
        "json regex choice grammar json_object disable_any_whitespace disable_additional_properties "
        "whitespace_pattern structural_tag"
    ),
)

BEAM_SEARCH = Names(
    accepted="include_stop_str_in_output temperature",  # beams are ranked by the model's own log-probabilities
    refused=(
        Refusal(
            "structured_outputs", 'Use model.generate(backend="paged", num_beams=..., prefix_allowed_tokens_fn=...).'
        ),
        Refusal("watermarking", _WATERMARKS),
    ),
    positional=(
        "beam_width max_tokens ignore_eos temperature length_penalty include_stop_str_in_output structured_outputs "
        "skip_special_tokens watermarking"
    ),
)

LORA = Names(
    accepted="base_model_name is_3d_lora_weight load_inplace",  # an adapter is always read as its files are now
    positional="lora_name lora_int_id lora_path base_model_name load_inplace is_3d_lora_weight",
)

_ATTRIBUTES = {
    "classify embed encode reward score": _ONLY_GENERATES,
    "enqueue enqueue_chat wait_for_completion": "Gather agenerate or achat, or call from several threads.",
    "apply_model collective_rpc finish_weight_update get_weight_version init_weight_transfer_engine "
    "shutdown_weight_transfer_engine start_draft_weight_update start_weight_update update_weight_version "
    "update_weights": _TRAIN,
    "release_kv_cache_memory sleep wake_up": "close() frees the memory. Make another LLM when you need it.",
    "from_engine_args": "Give the arguments to LLM itself.",
    "get_metrics": "Call stats().",
    "start_profile stop_profile": "Use torch.profiler.",
    "reset_mm_cache": "Leave it out: images are remembered by their pixels, so none is ever stale.",
    "llm_engine model_config renderer": "Use max_model_len, get_tokenizer() and stats().",
}
_WAYS_OUT = {name: way_out for names, way_out in _ATTRIBUTES.items() for name in names.split()}


class _AbsentError(UnsupportedError, AttributeError):
    """So that `hasattr` says no."""


def refuse_attribute(name: str) -> None:
    """Raises if vLLM's `LLM` has it."""
    if name in _WAYS_OUT:
        raise _AbsentError(f"pagedllm does not support vLLM's LLM.{name}. {_WAYS_OUT[name]}")
