"""Finding the model in a pipeline, an `LLM` or a framework's object."""

import contextlib
from collections.abc import Callable
from typing import Any

from pagedllm.engine.lifecycle import registry
from pagedllm.errors import InvalidRequestError
from pagedllm.models.loading import unwrap

# By how the full name of a class or of one of its bases begins, so that no framework is imported.
_INSIDE: dict[str, Callable[[Any], Any]] = {
    "transformers.pipelines.base.Pipeline": lambda pipeline: pipeline.model,
    "pagedllm.llm.LLM": lambda llm: llm._attachment,
    "langchain_pagedllm.": lambda ours: ours._model(),
    "llama_index.llms.pagedllm.": lambda ours: ours._model,
    "langchain_core.runnables.base.RunnableBinding": lambda binding: binding.bound,
    "langchain_core.runnables.fallbacks.RunnableWithFallbacks": lambda wrapped: wrapped.runnable,
    "langchain_core.runnables.configurable.DynamicRunnable": lambda wrapped: wrapped.default,
    "langchain_core.runnables.base.RunnableSequence": lambda chain: _first_model(chain.steps),
    "langchain_huggingface.chat_models.huggingface.ChatHuggingFace": lambda chat: chat.llm,
    "langchain_huggingface.llms.huggingface_pipeline.HuggingFacePipeline": lambda llm: llm.pipeline,
    "langchain_community.llms.huggingface_pipeline.HuggingFacePipeline": lambda llm: llm.pipeline,
    "llama_index.llms.huggingface.base.HuggingFaceLLM": lambda llm: llm._model,
}
_LAZY = "pagedllm.frameworks.lazy_model.LazyModel"


def attachment_in(holder: Any, load: bool = False) -> registry.Attachment:
    """One of our framework objects may not have loaded its model. Without `load`, it then has an empty one."""
    if isinstance(holder, registry.Attachment):
        return holder
    names = [f"{kind.__module__}.{kind.__name__}" for kind in type(holder).__mro__]
    if _LAZY in names:
        inner = holder.llm() if load else holder._llm or holder._model
        return registry.Attachment() if isinstance(inner, str) else attachment_in(inner)
    for start, inside in _INSIDE.items():
        if any(name.startswith(start) for name in names):
            return attachment_in(inside(holder), load)
    return registry.attachment(unwrap(holder))


def _first_model(steps: list[Any]) -> Any:
    for step in steps:
        with contextlib.suppress(InvalidRequestError):
            attachment_in(step)
            return step
    raise InvalidRequestError("No step of this chain is a model. Pass the model's own object.")
