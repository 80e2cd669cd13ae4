"""What the names in a LoRA checkpoint stand for."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from pagedllm.errors import InvalidRequestError
from pagedllm.models.adapters import selection

# The way to the language model differs between a checkpoint's text-only class, its class for images, and that class
# before transformers 4.52.
_WAY_IN = re.compile(r"\A((model|language_model)\.)+")


def translator(model: nn.Module) -> Callable[[str], str]:
    """From a saved module's name to the one that it has in `model`. A name that fits none, or several, stays."""
    names = defaultdict(list)
    for name, _ in selection.walk(model):
        names[_WAY_IN.sub("", name)].append(name)

    def translate(saved: str) -> str:
        found = names.get(_WAY_IN.sub("", saved), ()) if _WAY_IN.match(saved) else ()
        return found[0] if len(found) == 1 else saved

    return translate


def is_targeted(config: Mapping[str, Any], name: str, title: str) -> bool:
    """Whether PEFT would adapt that module. A config that was edited after saving may leave it out."""
    targets, excluded = config.get("target_modules"), config.get("exclude_modules")
    layers = config.get("layers_to_transform")
    try:
        if excluded and _matches(excluded, name):
            return False
        if targets is None or targets == "all-linear":
            return True
        if not _matches(targets, name):
            return False
        if layers in (None, []) or isinstance(targets, str) or name in targets:
            return True
        return any(f".{layer}." in name for layer in (layers if isinstance(layers, list) else [layers]))
    except (re.error, TypeError) as error:
        raise InvalidRequestError(
            f"{title} has target_modules or exclude_modules that are not valid: {error}"
        ) from error


def _matches(wanted: Any, name: str) -> bool:
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, name))
    return any(f".{name}".endswith(f".{each}") for each in wanted)
