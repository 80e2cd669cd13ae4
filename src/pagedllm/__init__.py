"""Paged-KV, continuously batched inference for the transformers model that you already hold.

Importing this package makes `generate` accept `backend=`. Only the names in `__all__` are public.
"""

from pagedllm.backend import wrapper
from pagedllm.backend.control import disable, enable, stats
from pagedllm.errors import EngineError, InvalidRequestError, PagedLLMError, UnsupportedError
from pagedllm.llm import LLM
from pagedllm.lora_request import LoRARequest
from pagedllm.outputs import CompletionOutput, Likelihood, RequestOutput, Stats
from pagedllm.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "InvalidRequestError",
    "Likelihood",
    "LoRARequest",
    "PagedLLMError",
    "RequestOutput",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "UnsupportedError",
    "disable",
    "enable",
    "stats",
]

wrapper.install()
