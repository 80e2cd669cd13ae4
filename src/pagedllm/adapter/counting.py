"""The length of a prompt as the model would see it."""

from pagedllm.adapter.lazy_model import LazyModel
from pagedllm.text.prompts import Prompt, encode_prompt


def count_tokens(model: LazyModel, prompt: Prompt) -> int:
    return len(encode_prompt(model.llm().get_tokenizer(), "the prompt", prompt).tokens)
