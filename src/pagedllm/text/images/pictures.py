"""An image that a processor can be given: in memory, whole, and within the limits."""

import hashlib
import io
import os
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from transformers.image_utils import load_image

from pagedllm.errors import InvalidRequestError, LimitError
from pagedllm.text.images import sources
from pagedllm.text.images.settings import ImageSettings

MOST_PIXELS = 80_000_000
_MOST_STRETCH = 200  # processors scale the short side up, and the long one with it
# Not all of Pillow's: for some it starts another program. HEIF needs a plug-in that the user has registered.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "ICO")
_loading = threading.Lock()  # Pillow reads a file on first use, and two calls may be given one image


@dataclass(frozen=True, eq=False)
class Pinned:
    """An image that no longer depends on a file or a server. Its `repr` tells it from any other, for cache keys."""

    digest: str
    source: Any = field(repr=False)


def pin(name: str, source: Any, settings: ImageSettings) -> Pinned:
    if isinstance(source, str | os.PathLike):
        source = sources.read(name, source, settings)
    if isinstance(source, bytes | bytearray):
        return Pinned(hashlib.sha256(source).hexdigest(), source)
    image = data = picture(name, source, settings)
    if isinstance(image, Image.Image):
        form = repr((image.mode, image.size, image.getpalette(None), image.info))
    else:
        form = repr((image.dtype, image.shape))
    if torch.is_tensor(image):  # as bytes, since NumPy has no bf16
        data = image.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return Pinned(hashlib.sha256(form.encode() + data.tobytes()).hexdigest(), image)


def picture(name: str, source: Any, settings: ImageSettings) -> Any:
    """As in transformers: a file's content goes through `load_image`, and an object is taken as it is."""
    source = source.source if isinstance(source, Pinned) else source
    if isinstance(source, str | os.PathLike):
        source = sources.read(name, source, settings)
    if isinstance(source, np.ndarray | torch.Tensor):
        _check_shape(name, *_sides(name, source))
        return source
    if not isinstance(source, bytes | bytearray | Image.Image):
        raise InvalidRequestError(
            f"{name} must be a PIL image, an array, a file's bytes, a URL or a path, but is a {type(source).__name__}."
        )
    try:
        return _loaded(name, source) if isinstance(source, Image.Image) else _decoded(name, source)
    except InvalidRequestError:
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"{name} has too many pixels. Scale it down. Pillow says: {error}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequestError(f"{name} is damaged or cut short: {error}") from error


def pixels(image: Any) -> int:
    width, height = image.size if isinstance(image, Image.Image) else _sides("", image)
    return width * height


def _loaded(name: str, image: Image.Image) -> Image.Image:
    _check_shape(name, *image.size)
    with _loading:
        image.load()
    return image


def _decoded(name: str, content: bytes | bytearray) -> Image.Image:
    sources.check_size(name, len(content))
    Image.init()
    formats = [each for each in _FORMATS if each in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"{name} is not an image, or its header is damaged. These formats are read: {', '.join(formats)}."
        ) from None
    _check_shape(name, *image.size)
    return load_image(image)


def _sides(name: str, array: Any) -> tuple[int, int]:
    match tuple(array.shape):
        case (height, width) | (height, width, 1 | 3 | 4) | (1 | 3 | 4, height, width):
            return width, height
    raise InvalidRequestError(
        f"{name} is an array of shape {tuple(array.shape)}, but an image's is (height, width, 3) or "
        "(3, height, width). Give several images as a list."
    )


def _check_shape(name: str, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise LimitError(f"{name} has {width:,} by {height:,} pixels, but may have {MOST_PIXELS:,}. Scale it down.")
    if not 0 < max(width, height) <= _MOST_STRETCH * min(width, height):
        raise LimitError(
            f"{name} has {width:,} by {height:,} pixels, but one side may be at most {_MOST_STRETCH} times the other."
        )
