"""A processor's two parts, as we hand them to a copy of it. So the processor's own code lays the prompt out."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from transformers import BatchEncoding

_MOST_BYTES = 256 * 2**20


class Recent:
    """What one call has lately decoded or preprocessed. The least recently used goes first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int, Any]] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable, make: Callable[[], Any], size: Callable[[Any], int], keep: Any) -> Any:
        """`keep` holds the objects whose ids are in `key`, so that no others can get those ids."""
        if key not in self._entries:
            made = make()
            self._entries[key] = made, size(made), keep
            self._bytes += self._entries[key][1]
        self._entries.move_to_end(key)
        while self._bytes > _MOST_BYTES and len(self._entries) > 1:
            self._bytes -= self._entries.popitem(last=False)[1][1]
        return self._entries[key][0]


class _StandIn:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class RememberingImageProcessor(_StandIn):
    """Preprocesses the same images once, however many questions are asked about them."""

    def __init__(self, real: Any, recent: Recent, images: list[Any], image_bytes: int) -> None:
        super().__init__(real)
        self._recent, self._images, self._image_bytes = recent, images, image_bytes

    def __call__(self, images: Any, *more: Any, **named: Any) -> Any:
        if more or (ids := self._ids(images)) is None:
            return self._real(images, *more, **named)

        def size(output: Any) -> int:
            return self._image_bytes + _bytes(list(output.values()))

        output = self._recent.get((ids, repr(named)), lambda: self._real(images, **named), size, self._images)
        return copy.deepcopy(output)  # processors take it apart

    def _ids(self, images: Any) -> Hashable:
        """`None` unless they are the prompt's own, which nothing changes."""
        if isinstance(images, list | tuple):
            inner = tuple(map(self._ids, images))
            return None if None in inner else inner
        return id(images) if any(images is own for own in self._images) else None


class ShieldingTokenizer(_StandIn):
    """For a text in which a `Shield`'s marks hide what users have spelled, so that the processor leaves that alone."""

    def __init__(self, real: Any, encode: Callable[[str, bool], list[int]]) -> None:
        """`encode` is given a marked text, and whether to add special tokens."""
        super().__init__(real)
        self._encode = encode
        self.texts: list[str] = []  # all that it has been given

    def __len__(self) -> int:
        return len(self._real)

    def __call__(self, text: str | list[str], **named: Any) -> Any:
        output = self._real(text, **named)
        texts = [text] if isinstance(text, str) else text
        self.texts += texts
        rows = [self._encode(each, named.get("add_special_tokens", True)) for each in texts]
        data: dict[str, Any] = {"input_ids": rows}
        for name, value in (("attention_mask", 1), ("token_type_ids", 0)):
            if name in output:
                data[name] = [[value] * len(row) for row in rows]
        if isinstance(text, str) and not named.get("return_tensors"):
            data = {name: value[0] for name, value in data.items()}
        # Processors use the encodings to count an image's tokens, of which the marked text has as many.
        return BatchEncoding(data, output.encodings, named.get("return_tensors"))


def _bytes(value: Any) -> int:
    return sum(map(_bytes, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 0)
