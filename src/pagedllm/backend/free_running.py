"""A call whose rows run as independent requests, each leaving the batch when it ends."""

from array import array
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from pagedllm.backend import rows
from pagedllm.backend.history import History, counted_positions
from pagedllm.backend.rules import Rules
from pagedllm.backend.session import Session
from pagedllm.engine import call
from pagedllm.engine.request import Request
from pagedllm.models.private_names import CACHE_ARGUMENT


class FreeRun:
    """Making one checks the rows. They are submitted only later, where Ctrl-C is sure to cancel them."""

    def __init__(
        self, session: Session, input_ids: Tensor, mask: Tensor | None, rules: Rules, pad: Tensor | None, config: Any
    ) -> None:
        engine = session.engine
        ids, self._mask = rows.checked(engine, input_ids, mask, rules.max_tokens)
        engine.limits.check_tokens("sequence_bias or bad_words_ids", rules.biased_tokens)
        self._session, self._input_ids, self._pad, self._config = session, input_ids, pad, config

        session.started = True
        seed = call.draw_seed() if rules.sampling.temperature else 0
        self.requests: list[Request] = []
        for index, (row, kept) in enumerate(zip(ids, self._mask, strict=True)):
            request = Request(
                array("i", row[kept].tolist()),
                rules.max_tokens,
                rules.sampling,
                seed + index,
                rules.stop_tokens,
                rules.min_tokens,
                biases=rules.biases,
                salt=session.salt,
            )
            # Stock's processors and criteria see left padding. A right-padded row is treated as if it were alone.
            if rules.sampling.penalises and kept[-1]:
                skipped = int(rules.unpenalised[index]) if isinstance(rules.unpenalised, Tensor) else rules.unpenalised
                seen = row[skipped:]
                request.penalised_prompt = array("i", seen[(seen >= 0) & (seen < engine.limits.vocab_size)].tolist())
            if rules.biases is not None and kept[-1]:
                request.padded_prompt = array("i", row.tolist())
            if rules.stop_strings is not None:
                request.stop_check = _stop_check(rules.stop_strings, row if kept[-1] else row[kept])
            self.requests.append(request)
        self.call = call.Call(engine, self.requests)

    def result(self) -> Any:
        """Wait for the answers, and return what stock would."""
        self.call.wait()
        requests = self.requests
        width = max(request.generated for request in requests)
        filler = [] if self._pad is None else [int(self._pad)]  # without one there is no end token, and no row is short
        answers = [[*r.tokens[r.prompt_length :], *filler * (width - r.generated)] for r in requests]
        sequences = torch.cat((self._input_ids, torch.tensor(answers, device=self._input_ids.device)), dim=1)
        if not self._config.return_dict_in_generate:
            return sequences
        mask = np.pad(self._mask, ((0, 0), (0, width - 1)), constant_values=True)
        history = History(sequences[:, :-1].cpu().numpy().copy(), mask, counted_positions(mask))
        cache = self._session.returned_cache(history) if self._config.use_cache else None
        return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE_ARGUMENT: cache})


def _stop_check(criterion: Any, prompt: np.ndarray) -> Callable[[int], bool]:
    # A stop string may begin in the prompt.
    recent = deque(prompt.tolist(), maxlen=criterion.maximum_token_len)

    def check(token: int) -> bool:
        recent.append(token)
        return bool(criterion(torch.tensor([list(recent)]), None))

    return check
