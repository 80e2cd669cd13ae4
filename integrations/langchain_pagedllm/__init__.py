"""pagedllm's models for LangChain."""

from langchain_pagedllm.chat_model import ChatPagedLLM
from langchain_pagedllm.llm import PagedLLM

__all__ = ["ChatPagedLLM", "PagedLLM"]
