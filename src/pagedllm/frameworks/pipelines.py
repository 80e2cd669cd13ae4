"""What a transformers pipeline sends and returns. Its own code makes the tokens and the text."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import transformers

from pagedllm.errors import UnsupportedError
from pagedllm.frameworks.decoding import from_config, in_our_words
from pagedllm.models import private_names

# A pipeline's arguments that shape the tokens before decoding, or the text after it.
TEXT_NAMES = frozenset(
    {
        *("add_special_tokens", "handle_long_generation", "padding", "tokenizer_encode_kwargs", "truncation"),
        *("clean_up_tokenization_spaces", "return_full_text", "skip_special_tokens"),
    }
)
PIPELINE_NAMES = TEXT_NAMES | vars(transformers.GenerationConfig()).keys() | {"stop_sequence"}


def new_pipeline(model: Any, tokenizer: Any, arguments: Mapping[str, Any]) -> Any:
    """It leaves the model where it is, and the tokenizer as it is."""
    device = None if hasattr(model, "hf_device_map") else model.device
    return transformers.TextGenerationPipeline(
        model=model, tokenizer=copy.copy(tokenizer), task="text-generation", device=device, **arguments
    )


class PipelineCall:
    """A pipeline, as one call with these `arguments` would find it."""

    def __init__(self, pipeline: Any, arguments: Mapping[str, Any], tokenizer: Any = None) -> None:
        self._pipeline = view = copy.copy(pipeline)
        view.tokenizer = pipeline.tokenizer if tokenizer is None else tokenizer
        # As in `Pipeline.__call__`.
        before, during, after = view._sanitize_parameters(**arguments)
        self._before, self._after = view._preprocess_params | before, view._postprocess_params | after
        view._forward_params = view._forward_params | during

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those that it would decode with, in our words."""
        if self._before.get("prefix"):
            raise UnsupportedError("PagedLLM cannot add the pipeline's prefix. Put it in the prompt.")
        config, arguments = private_names.pipeline_settings(self._pipeline)
        settings = from_config(config) | in_our_words({"eos_token_id": config.eos_token_id})
        settings |= in_our_words({name: arguments[name] for name in arguments.keys() - {"tokenizer"}})
        return settings | {"do_sample": bool(arguments.get("do_sample", config.do_sample))}

    @property
    def adds_special_tokens(self) -> bool:
        return self._before.get("add_special_tokens") is not False

    def describe(self) -> object:
        """All that it adds to the model's and the caller's settings, for a cache's key."""
        tokenizer = self._pipeline.tokenizer
        cutting = (tokenizer.truncation_side, tokenizer.model_max_length)
        return [cutting, *(sorted(each.items()) for each in (self._before, self.settings, self._after))]

    def tokens(self, prompt: str) -> list[int]:
        inputs = self._pipeline.preprocess(prompt, **self._before)
        ids = inputs["input_ids"][0]
        return (ids[inputs["attention_mask"][0].bool()] if "attention_mask" in inputs else ids).tolist()

    def text(self, prompt: str, prompt_tokens: Sequence[int], answer: Sequence[int]) -> str:
        """Unless the pipeline is told otherwise, it begins with the prompt."""
        outputs = {
            "generated_sequence": torch.tensor([[[*prompt_tokens, *answer]]]),
            "input_ids": torch.tensor([prompt_tokens]),
            "prompt_text": prompt,
        }
        (record,) = self._pipeline.postprocess(outputs, **self._after)
        if "generated_text" not in record:
            raise UnsupportedError("PagedLLM returns text, so the pipeline cannot have return_tensors.")
        return record["generated_text"]
