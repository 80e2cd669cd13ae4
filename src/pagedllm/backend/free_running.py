"""A call whose rows run as independent requests, each leaving the batch when it ends."""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from pagedllm.backend.completion import Gathered, complete, hidden_states
from pagedllm.backend.history import History
from pagedllm.backend.listening import Listener
from pagedllm.backend.returning import final_cache, wants_of
from pagedllm.backend.rules import Rules
from pagedllm.backend.session import Session
from pagedllm.engine import call
from pagedllm.engine.requests.request import Request
from pagedllm.engine.requests.spec import Spec
from pagedllm.models.modes import without_gradients
from pagedllm.models.private_names import CACHE_ARGUMENT
from pagedllm.runner.capture_lock import without_recording


class FreeRun:
    """Making one checks the rows. They are submitted only later, where Ctrl-C is sure to cancel them."""

    def __init__(
        self, session: Session, input_ids: Tensor, inputs: dict[str, Any], rules: Rules, processors: Any, pad: int
    ) -> None:
        """`inputs` are the model's other arguments. Stock's `processors` serve only to report scores."""
        engine, config = session.engine, session.config
        self._prompt = prompt = session.prompt(input_ids, inputs, rules.max_tokens)
        engine.limits.check_tokens("sequence_bias or bad_words_ids", rules.biased_tokens)
        self._session, self._input_ids, self._pad, self._processors = session, input_ids, pad, processors
        self._deadline = rules.deadline
        wants = wants_of(session, prompt, rules.max_tokens)
        self._wants = wants = replace(
            wants,
            stream=session.streamer is not None or rules.deadline is not None,
            drawn_logits=bool(config.return_dict_in_generate and (config.output_scores or config.output_logits)),
        )

        session.started = True
        seed = call.draw_seed() if rules.sampling.temperature else 0
        self.requests: list[Request] = []
        for index, (row, kept) in enumerate(zip(input_ids.cpu().numpy(), prompt.mask, strict=True)):
            # Stock's processors and criteria see left padding. A right-padded row is treated as if it were alone.
            alone = not kept[-1] and 0 < len(row) <= len(kept)
            seen, source = row[kept[-len(row) :]] if alone else row, prompt.source(index)
            skipped = int(rules.unpenalised[index]) if isinstance(rules.unpenalised, Tensor) else rules.unpenalised
            spec = Spec(
                rules.max_tokens,
                rules.sampling,
                seed + index,
                rules.stop_tokens,
                rules.min_tokens,
                None if rules.stop_strings is None else _stop_check(rules.stop_strings, seen),
                biases=rules.biases,
                penalised_prompt=_penalised(seen[0 if alone else skipped :]) if rules.sampling.penalises else None,
                padded_prompt=None if rules.biases is None else array("i", seen.tolist()),
                source=source,
                wants=replace(wants, hidden_from=source.carried.end) if source.carried else wants,
            )
            self.requests.append(Request(prompt.tokens(index), spec))
        self.call = call.Call(engine, self.requests)

    @without_gradients
    def result(self) -> Any:
        """Wait for the answers, and return what stock would."""
        width, config = self._wait(), self._session.config
        answers = np.full((len(self.requests), width), self._pad)
        for answer, request in zip(answers, self.requests, strict=True):
            tokens = request.tokens[request.prompt_length : request.prompt_length + width]
            answer[: len(tokens)] = tokens
        sequences = torch.cat((self._input_ids, torch.tensor(answers, device=self._input_ids.device)), dim=1)
        output = sequences
        if config.return_dict_in_generate or self._wants.past:
            output = without_recording(lambda: self._details(sequences, self._prompt.extended(answers[:, :-1])))
        if self._session.streamer is not None:
            self._session.streamer.streamer.end()
        return output if config.return_dict_in_generate else sequences

    def _wait(self) -> int:
        """Returns the width of the answers."""
        if not self._wants.stream:
            self.call.wait()
            return max(request.generated for request in self.requests)
        held = self._session.streamer
        if held is not None:
            held.release()
        listener = Listener(self.requests, self._pad, held and held.streamer, self._deadline)
        self.call.wait(listener.note, blocking=held is None)
        if self._deadline is not None:
            self._session.engine.release([], wait=True)  # until the rows are cancelled
        return listener.width

    def _details(self, sequences: Tensor, history: History) -> Any:
        session, config, width = self._session, self._session.config, history.width - self._prompt.width + 1
        found = [Gathered().add(request) for request in self.requests]
        missing = [max(0, width - request.generated) for request in self.requests]
        if any(missing) and (self._wants.past or self._wants.drawn_logits or self._wants.hidden):
            session.engine.limits.check_tokens("pad_token_id", [self._pad])
        complete(session.engine, history, found, self._wants, missing)
        details: dict[str, Any] = {CACHE_ARGUMENT: final_cache(session, history, found, self._wants)}
        if self._wants.drawn_logits:
            logits = torch.stack([torch.cat(row.logits)[:width] for row in found], 1)
            steps = tuple(step.to(sequences.device, torch.float32, copy=True) for step in logits)
            details["logits"] = steps if config.output_logits else None
            if config.output_scores:
                seen = (sequences[:, : sequences.shape[1] - width + step] for step in range(width))
                details["scores"] = tuple(map(self._processors, seen, steps))
        if self._wants.hidden:
            layers = hidden_states(found, history.mask[:, history.carried :])
            sizes = [self._prompt.width - history.carried, *[1] * (width - 1)]
            by_layer = ([None] * width if layer is None else layer.split(sizes, -2) for layer in layers)
            details["hidden_states"] = tuple(zip(*by_layer, strict=True))
        return GenerateDecoderOnlyOutput(sequences=sequences, **details)


def _penalised(tokens: np.ndarray) -> "array[int]":
    return array("i", tokens[tokens >= 0].tolist())


def _stop_check(criterion: Any, prompt: np.ndarray) -> Callable[[int], bool]:
    # A stop string may begin in the prompt.
    recent = deque(prompt.tolist(), maxlen=criterion.maximum_token_len)

    def check(token: int) -> bool:
        recent.append(token)
        return bool(criterion(torch.tensor([list(recent)]), None))

    return check
