"""Following free-running rows a token at a time, as stock's loop would, for a streamer or a time limit."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagedllm.engine.requests.request import Request, Update


class Listener:
    def __init__(self, requests: Sequence[Request], pad: int, streamer: Any, deadline: float | None) -> None:
        self._requests, self._pad, self._streamer, self._deadline = requests, pad, streamer, deadline
        self._generated = dict.fromkeys(requests, 0)
        self._live = set(requests)
        self._behind = set(requests)  # those whose next token is awaited
        self.width = 0  # the tokens of each row that have been passed on

    def note(self, update: Update) -> bool:
        """Returns whether the time is up."""
        if update.ended and update.request.error is not None:
            raise update.request.error
        self._generated[update.request] = update.generated
        if update.ended:
            self._live.discard(update.request)
        if update.ended or update.generated > self.width:
            self._behind.discard(update.request)
        while not self._behind and max(self._generated.values()) > self.width:
            if self._streamer is not None:
                self._streamer.put(torch.tensor(list(map(self._token, self._requests)), device="cpu"))
            self.width += 1
            if self._deadline is not None and time.time() > self._deadline:
                return True
            self._behind = {request for request in self._live if self._generated[request] <= self.width}
        return False

    def _token(self, request: Request) -> int:
        drawn = self._generated[request] > self.width
        return request.tokens[request.prompt_length + self.width] if drawn else self._pad


class HeldStreamer:
    """Stock sends a streamer the prompt early on. It waits here until the call can no longer fall back."""

    def __init__(self, streamer: Any) -> None:
        self.streamer = streamer
        self._held: list[Tensor] = []

    def put(self, value: Tensor) -> None:
        self._held.append(value)

    def release(self) -> None:
        while self._held:
            self.streamer.put(self._held.pop(0))
