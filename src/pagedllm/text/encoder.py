"""From a prompt to a request's tokens and columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pagedllm.columns import Columns
from pagedllm.engine.requests.limits import Limits
from pagedllm.errors import InvalidRequestError, PagedLLMError
from pagedllm.text.images.vision import Vision
from pagedllm.text.prompts import Encoded, Prompt, encode_prompt
from pagedllm.text.token_options import TokenOptions


class Overrides(NamedTuple):
    """How one call wants its prompts encoded."""

    tokens: TokenOptions = TokenOptions()
    processor_arguments: Mapping[str, Any] = {}  # as in vLLM, they replace a prompt's own


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    limits: Limits
    vision: Vision
    # Runs the vision tower on a processor's output. Features are shared only under the same salt.
    look: Callable[[Mapping[str, Any], bytes], tuple[list[int], Columns]]
    overrides: Overrides

    def encode(self, name: str, prompt: Prompt, salt: bytes) -> Encoded:
        if self.overrides.processor_arguments and isinstance(prompt, Mapping):
            prompt = {key: value for key, value in prompt.items() if key != "mm_processor_kwargs"}
        options = self.overrides.tokens
        check = self.limits.check_text if options.most_tokens is None else None
        encoded = encode_prompt(self.tokenizer, name, prompt, check, self.vision, options.add_special_tokens)
        added_by = self.tokenizer if encoded.has_added_tokens else None
        kept = options.cut(encoded.tokens, self.limits.max_model_len, added_by)
        if encoded.inputs is None:
            return encoded._replace(tokens=kept)
        if len(kept) < len(encoded.tokens):
            raise InvalidRequestError(
                f"{name} has images, so tokenization_kwargs cannot truncate it. Shorten its text."
            )
        # Before the tower runs. Only the length, since an image's token may lie outside the vocabulary.
        self.limits.check_prompt(f"{name} with its images", [0] * len(encoded.tokens))
        try:
            tokens, columns = self.look(encoded.inputs, salt)
        except PagedLLMError:
            raise
        except ValueError as error:
            raise InvalidRequestError(f"The model rejected the images of {name}: {error}") from error
        if not columns.stamps:
            raise self.vision.unseen(name)
        return encoded._replace(tokens=tokens, columns=columns, inputs=None)
