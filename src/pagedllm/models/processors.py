"""Getting the processor of a model that reads images, together with its tokenizer."""

import copy
import os
from typing import Any, NamedTuple

from transformers import AutoProcessor, ProcessorMixin

from pagedllm.models import loading

_TEXT_ONLY = "the model reads only text."


class Preprocessors(NamedTuple):
    tokenizer: Any  # with the processor's chat template, if there is one
    processor: Any = None
    lack: str = _TEXT_ONLY  # why there is no processor


def find_preprocessors(
    given: Any, model: Any, trust_remote_code: bool, model_kwargs: dict[str, Any] | None
) -> Preprocessors:
    """`given` is a tokenizer, a processor, the name of either, or `None` for the model's own."""
    if isinstance(given, Preprocessors):
        return given
    processor, lack = given, "there is no processor. Pass it as tokenizer=processor."
    name, places = loading.locate(given, model, model_kwargs)
    if not loading.reads_images(model):
        processor, lack = None, _TEXT_ONLY
    elif isinstance(name, str | os.PathLike):
        try:
            processor = AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code, **places)
        except (ImportError, OSError, ValueError) as error:  # text needs only the tokenizer
            lack = f"the processor of {name} cannot be loaded: {' '.join(str(error).split())}"
    if not (isinstance(processor, ProcessorMixin) and hasattr(processor, "image_processor")):
        tokenizer = given.tokenizer if isinstance(given, ProcessorMixin) else given
        return Preprocessors(loading.find_tokenizer(tokenizer, model, trust_remote_code, model_kwargs), None, lack)
    tokenizer = loading.find_tokenizer(processor.tokenizer, model, trust_remote_code, model_kwargs)
    if tokenizer is not processor.tokenizer:  # Mistral's own would read a template's control tokens as text
        processor = copy.copy(processor)
        processor.tokenizer = tokenizer
    if processor.chat_template not in (None, tokenizer.chat_template):
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = processor.chat_template
    return Preprocessors(tokenizer, processor)
