"""Paged-KV, continuously batched inference for the transformers model that you already hold.

Importing this package makes `generate` accept `backend=`. Only the names in `__all__` are public.
"""

from pagedllm.backend import wrapper
from pagedllm.backend.control import disable, enable, stats
from pagedllm.errors import EngineError, InvalidRequestError, PagedLLMError, UnsupportedError
from pagedllm.llm import LLM
from pagedllm.lora_request import LoRARequest
from pagedllm.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, Likelihood, RequestOutput, Stats
from pagedllm.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams
from pagedllm.text.inputs import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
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
    "TextPrompt",
    "TokensPrompt",
    "UnsupportedError",
    "disable",
    "enable",
    "stats",
]

wrapper.install()
