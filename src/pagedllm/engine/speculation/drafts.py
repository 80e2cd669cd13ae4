"""The draft model that an engine's options name."""

import os
from typing import Any

from torch import nn

from pagedllm.errors import InvalidRequestError
from pagedllm.models import loading
from pagedllm.models.attach import attach
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.watching import changes
from pagedllm.options import Options


class Drafts:
    def __init__(self) -> None:
        self._loaded: dict[object, nn.Module] = {}  # the last that was loaded, by name
        self._borrowed: tuple[nn.Module, changes.State] | None = None  # if it is the user's

    def attach(self, model: Any, options: Options, hub: dict[str, Any]) -> PagedModel | None:
        self._borrowed = None
        if (speculation := options.speculation) is None or (draft := speculation.model) is None:
            return None
        if isinstance(draft, str | os.PathLike):
            if draft not in self._loaded:
                self._loaded = {draft: loading.load_model(draft, model.dtype, model_kwargs={"device_map": None, **hub})}
            draft = self._loaded[draft].to(model.device)
        if (draft := loading.unwrap(draft)) is model:
            raise InvalidRequestError("The draft model is the model itself. Give a smaller one.")
        if isinstance(speculation.model, nn.Module):
            self._borrowed = draft, changes.inspect(draft)
        # Its guesses change no answer, whatever its hooks do.
        return attach(draft, Options(per_token_hooks=True, block_size=options.block_size), keeps_all=True)

    def changed(self) -> bool:
        """Its graphs and fused layers hold its weights' addresses and dtypes, as the model's own do."""
        return self._borrowed is not None and changes.inspect(self._borrowed[0]) != self._borrowed[1]
