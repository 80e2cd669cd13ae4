"""Running the model's processor on a written prompt and its images."""

import copy
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any

from pagedllm.errors import InvalidRequestError, LimitError, PagedLLMError, UnsupportedError
from pagedllm.models.processors import Preprocessors
from pagedllm.text.images import pictures
from pagedllm.text.images.settings import ImageSettings, processor_arguments
from pagedllm.text.images.stand_ins import Recent, RememberingImageProcessor, ShieldingTokenizer
from pagedllm.text.tokenizing import Written, tokenize

_MOST_PIXELS = 4 * pictures.MOST_PIXELS  # in one prompt, whose images are all in memory at once
_PIXEL_BYTES = 4


class Vision:
    """For one call, on one thread. So no tenant's timing says what another has sent, and no file is read stale."""

    def __init__(self, found: Preprocessors, settings: ImageSettings) -> None:
        self.processor = found.processor
        self.settings = settings
        self._lack = found.lack
        self._pictures, self._outputs = Recent(), Recent()

    def check_count(self, name: str, count: int) -> None:
        if count and self.processor is None:
            raise InvalidRequestError(f"{name} has an image, but {self._lack}")
        if count > (most := self.settings.most_images):
            raise LimitError(
                f'{name} has {count:,} images, but may have {most:,}. Raise limit_mm_per_prompt={{"image": ...}}.'
            )

    def check_placeholders(self, name: str, written: Written) -> None:
        """With none at all, the processor may put the images in by itself."""
        if self._placeholders(written) not in (0, len(written.images)):
            raise self._mismatch(name, written)

    def describe(self) -> object:
        """All of the processor that decides an answer, in a form that is the same in any process."""
        if self.processor is None:
            return None
        own = {name: x for name, x in vars(self.processor).items() if isinstance(x, str | int | float)}
        image_processor = self.processor.image_processor
        return type(image_processor), image_processor.to_json_string(), own, self.settings.processor_arguments

    def process(self, name: str, written: Written) -> Any:
        """The processor's output, as a batch of one."""
        arguments = self.settings.processor_arguments | processor_arguments(written.processor_arguments)
        processor, text, images = copy.copy(self.processor), written.text, self._load(name, written)
        if images:
            size = _PIXEL_BYTES * sum(map(pictures.pixels, images))
            processor.image_processor = RememberingImageProcessor(
                processor.image_processor, self._outputs, images, size
            )
        shield, shielding = written.shield, None
        if shield is not None and self._spells_control_token(name, written):
            shielding = ShieldingTokenizer(processor.tokenizer, partial(self._tokenize_marked, name, written))
            processor.tokenizer, text = shielding, shield.mark(text, written.plain)
        # As `apply_chat_template` has it.
        if written.form is not None and (bos := processor.tokenizer.bos_token) and text.startswith(bos):
            arguments["add_special_tokens"] = False
        try:
            output = processor(text=text, images=[images] if images else None, return_tensors="pt", **arguments)
        except PagedLLMError:
            raise
        except Exception as error:
            if images and not self._placeholders(written) and self._placeholder:
                raise self._mismatch(name, written) from error
            raise InvalidRequestError(f"The model's processor rejected {name}: {error}") from error
        if images and self._placeholder:  # older processors do not count the placeholders
            marks = self.processor.tokenizer.convert_tokens_to_ids(self.placeholders)
            if not self._placeholders(written) and set(marks).isdisjoint(output["input_ids"][0].tolist()):
                raise self._mismatch(name, written)
        if shield and shielding is not None and len(shield.uncover("".join(shielding.texts))[1]) < len(written.plain):
            raise UnsupportedError(
                f"{name} spells a control token, which a {type(processor).__name__} cannot keep as text. Take it out."
            )
        if "attention_mask" in output and not output["attention_mask"].all():
            raise UnsupportedError(f"The {type(processor).__name__} has padded {name}. Turn its padding off.")
        return output

    def unseen(self, name: str) -> InvalidRequestError:
        how = f"Write {self._placeholder} once for each, or use" if self._placeholder else "Use"
        return InvalidRequestError(
            f"The text of {name} has no place for its images, so the model would never see them. "
            f"{how} chat with the images in a user's message."
        )

    @cached_property
    def placeholders(self) -> list[str]:
        """All that the processor or the model takes for media."""
        named = (getattr(self.processor, f"{kind}_token", None) for kind in ("image", "video", "audio"))
        expanded = getattr(getattr(self.processor, "tokenizer", None), "image_token", None)
        return [str(token) for token in (*named, expanded) if token]

    @property
    def _placeholder(self) -> str:
        return str(getattr(self.processor, "image_token", None) or "")

    def _placeholders(self, written: Written) -> int:
        """Without those that a message has only spelled."""
        if not (placeholder := self._placeholder):
            return 0
        return written.text.count(placeholder) - sum(written.text.startswith(placeholder, p) for p in written.plain)

    def _mismatch(self, name: str, written: Written) -> InvalidRequestError:
        counts = f"{name} has {len(written.images)} image(s), but {self._placeholders(written)} {self._placeholder}"
        if written.form is None:
            return InvalidRequestError(f"{counts} in its text. Write one for each image in multi_modal_data.")
        return InvalidRequestError(
            f"{counts} once the chat template has written it. Many templates show images only in a user's message."
        )

    def _spells_control_token(self, name: str, written: Written) -> bool:
        if not written.plain:
            return False
        if any(written.text.startswith(tuple(self.placeholders), place) for place in written.plain):
            return True
        tokenizer = self.processor.tokenizer
        return tokenize(tokenizer, name, written) != tokenize(tokenizer, name, written._replace(plain=()))

    def _tokenize_marked(self, name: str, written: Written, marked: str, add_special_tokens: bool) -> list[int]:
        assert written.shield is not None
        text, plain = written.shield.uncover(marked)
        own = written._replace(text=text, plain=plain, add_special_tokens=add_special_tokens)
        return tokenize(self.processor.tokenizer, name, own)

    def _load(self, name: str, written: Written) -> list[Any]:
        images, total = [], 0
        for index, source in enumerate(written.images):
            key = (type(source), source) if isinstance(source, str | bytes | PurePath) else id(source)
            load = partial(pictures.picture, f"image {index} of {name}", source, self.settings)
            images.append(self._pictures.get(key, load, lambda made: _PIXEL_BYTES * pictures.pixels(made), source))
            if (total := total + pictures.pixels(images[-1])) > _MOST_PIXELS:
                raise LimitError(f"The images of {name} have more than {_MOST_PIXELS:,} pixels. Scale them down.")
        return images
