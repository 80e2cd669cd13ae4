"""What an `LLM` may do about images. These are its own, and not those of the engine that it may share."""

import copy
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from transformers.processing_utils import TextKwargs

from pagedllm.checks import is_integer, require
from pagedllm.errors import InvalidRequestError

IMAGE_OPTIONS = frozenset(
    {"allowed_local_media_path", "allowed_media_domains", "limit_mm_per_prompt", "mm_processor_kwargs"}
)
_MOST_IMAGES = 64
# A processor would open a string that is given as media, and would pad or cut the text.
_NOT_FOR_IMAGES = {"images", "videos", "audio", "text", "text_kwargs", "common_kwargs", *TextKwargs.__annotations__}


class ImageSettings:
    """The arguments have vLLM's names."""

    def __init__(
        self,
        allowed_local_media_path: str | os.PathLike[str] | None = None,
        allowed_media_domains: Collection[str] | None = None,
        limit_mm_per_prompt: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        folder, domains, limits = allowed_local_media_path, allowed_media_domains, limit_mm_per_prompt
        is_folder = folder in (None, "") or (isinstance(folder, str | os.PathLike) and os.path.isdir(folder))
        require(is_folder, "allowed_local_media_path", "a folder that exists", folder)
        are_hosts = isinstance(domains, list | tuple | set | frozenset | None) and all(map(_is_host, domains or ()))
        require(are_hosts, "allowed_media_domains", 'a list of host names, like ["example.com"]', domains)
        if isinstance(limits, Mapping):  # beside a count, vLLM takes sizes to profile its memory with
            limits = {kind: x.get("count", _MOST_IMAGES) if isinstance(x, Mapping) else x for kind, x in limits.items()}
        are_counts = isinstance(limits, Mapping | None) and all(
            kind in ("image", "video", "audio") and is_integer(count) and count >= 0
            for kind, count in (limits or {}).items()
        )
        require(are_counts, "limit_mm_per_prompt", 'a dict like {"image": 4}', limits)
        self.folder = Path(folder).resolve() if folder else None
        self.domains = frozenset(domain.lower() for domain in domains or ())
        self.most_images = (limits or {}).get("image", _MOST_IMAGES)
        self.processor_arguments = processor_arguments(mm_processor_kwargs)

    def with_arguments(self, more: Mapping[str, Any]) -> Self:
        """For one call, which gives the processor `more`."""
        settings = copy.copy(self)
        settings.processor_arguments = {**self.processor_arguments, **more}
        return settings


def processor_arguments(given: Any) -> dict[str, Any]:
    """A checked copy of `mm_processor_kwargs`."""
    require(isinstance(given, Mapping | None), "mm_processor_kwargs", "a dict", given)
    for name in _NOT_FOR_IMAGES.intersection(given or ()):
        raise InvalidRequestError(f"mm_processor_kwargs says how images are processed, so it cannot set {name}.")
    return dict(given or {})


def _is_host(name: Any) -> bool:
    """Without a scheme, port, path or wildcard, none of which would ever match. An IPv6 address has several colons."""
    return isinstance(name, str) and bool(name) and not set(name) & set("/*@ ") and name.count(":") != 1
