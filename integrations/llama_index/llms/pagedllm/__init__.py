"""pagedllm for LlamaIndex."""

from llama_index.llms.pagedllm.base import PagedLLM

__all__ = ["PagedLLM"]
