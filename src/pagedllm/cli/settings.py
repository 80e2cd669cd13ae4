"""What `pagedllm generate` was told, apart from its prompts."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pagedllm.cli.fingerprint import digest, model_identity, sampled_identity
from pagedllm.models.loading import parse_dtype
from pagedllm.options import Options
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.prompts import Chat, Conversation

# A resumed run may change these, as after running out of memory. Any other option may change an answer.
_FREE_OPTIONS = {
    *("max_num_seqs", "max_num_batched_tokens", "block_size", "enable_prefix_caching", "enforce_eager"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "cpu_offload_kv_bytes"),
    *("tensor_parallel_size", "pipeline_parallel_size"),
}


@dataclass(frozen=True)
class Settings:
    model: str
    dtype: str
    trust_remote_code: bool
    sampling: dict[str, Any]  # the flags that were given
    raw: bool
    thinking: bool | None = None
    trust_control_tokens: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _ = self.params, self.is_split  # a mistake should not cost a download

    @cached_property
    def params(self) -> SamplingParams:
        return SamplingParams(**{"max_tokens": 128, "temperature": 0.0, **self.sampling})

    @property
    def is_split(self) -> bool:
        """Such a model is loaded by its workers, so `LLM` must be given its name."""
        return Options().updated(self.options).ranks > 1

    @property
    def for_llm(self) -> dict[str, Any]:
        dtype = self.dtype if self.is_split else "auto"  # otherwise the model is loaded first
        return {"dtype": dtype, "trust_remote_code": self.trust_remote_code, **self.options}

    def chat(self, messages: Conversation) -> Chat:
        return Chat(messages, enable_thinking=self.thinking, trust_control_tokens=self.trust_control_tokens)

    def digest(self) -> str:
        return self._digest(model_identity(self.model, self.trust_remote_code))

    def first_digest(self) -> str:
        """What the first release wrote for these settings."""
        return self._digest(sampled_identity(self.model))

    def _digest(self, model: Any) -> str:
        """A setting that is added later must count only where it is given, or no older file could be resumed."""
        params, dtype = self.params, str(parse_dtype(self.dtype))
        sampling = [params.max_tokens, params.temperature, params.top_p, params.seed]
        later = {"thinking": self.thinking, "trust_control_tokens": self.trust_control_tokens or None}
        given = [[name, value] for name, value in later.items() if value is not None]
        options = ([name, self.options[name]] for name in sorted(self.options.keys() - _FREE_OPTIONS))
        given += ([name, value] for name, value in options if value != getattr(Options(), name))
        return digest([model, dtype, self.trust_remote_code, self.raw, *sampling, *given])
