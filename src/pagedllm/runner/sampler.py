"""What the sampling kernel is given: a record for each draw, and the tables that stay on the device."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pagedllm.runner.transfer import to_device
from pagedllm.step import Chunk, Marks, Seating
from pagedllm_kernels.addresses import cell_of, take_over
from pagedllm_kernels.draws import BIAS_SHIFT, BIASES, DRAW, IN_PROMPT, STOPS, streams

_LEAST = 1e-30  # anything lower would round to zero in fp32
_MOST = 2**31 - 1

SETTINGS = np.dtype(
    [
        ("draw", DRAW),  # those of its fields that are the same for all of a seat's draws
        ("seed", np.int64),
        ("prompt_length", np.int32),
        ("min_tokens", np.int32),
        ("logprobs", np.int32),  # negative for none
        ("keeps_logits", np.int32),
    ]
)


def settings_of(seating: Seating) -> np.ndarray:
    sampling, settings = seating.sampling, np.zeros((), SETTINGS)
    settings["seed"] = (seating.seed + 2**63) % 2**64 - 2**63
    settings["prompt_length"], settings["min_tokens"] = seating.prompt_length, min(seating.min_tokens, _MOST)
    settings["logprobs"] = -1 if sampling.logprobs is None else min(sampling.logprobs, _MOST)
    settings["keeps_logits"] = seating.keeps_logits
    for name, value in {
        "seat": seating.seat,
        "temperature": sampling.temperature and max(sampling.temperature, _LEAST),
        "top_k": min(max(sampling.top_k, 0), _MOST),
        "top_p": sampling.top_p,
        "log_min_p": math.log(sampling.min_p) if sampling.min_p else -math.inf,
        "min_p_first": sampling.min_p_first,
        "typical_p": max(sampling.typical_p, _LEAST) if sampling.typical_p < 1 else 0,
        "allowed": -1,
        "marked": sampling.penalises or seating.biased,
        "biased": seating.biased,
        "repetition": sampling.repetition_penalty,
        "frequency": sampling.frequency_penalty,
        "presence": sampling.presence_penalty,
        "counts": sampling.penalises,
    }.items():
        settings["draw"][name] = value
    return settings


def draws_of(settings: np.ndarray, positions: np.ndarray, chunks: Sequence[Chunk]) -> np.ndarray:
    """For the draws after `positions`, each with its seat's `settings`. Those of `chunks` are the last."""
    draws, answered = settings["draw"].copy(), positions + 1 - settings["prompt_length"]
    if draws["temperature"].any():
        draws["stream"] = streams(settings["seed"], answered)
    draws["bans"] = answered < settings["min_tokens"]
    draws["marked"] |= draws["bans"]
    row, constrained = len(draws) - sum(chunk.draws for chunk in chunks), 0
    for chunk in chunks:
        if chunk.is_masked:
            draws["allowed"][row], constrained = constrained, constrained + 1
        if chunk.draws > 1:
            own = draws[row : row + chunk.draws]
            own["guessed"], own["guess"], own["counts"] = range(chunk.draws), chunk.tokens[-chunk.draws :], 0
        row += chunk.draws
    return draws


class SamplerTables:
    """Each grows when a request first needs more of it, which a graph does not notice."""

    def __init__(self, vocab: int, device: torch.device) -> None:
        self.marks = torch.zeros(0, vocab + BIASES, dtype=torch.int32, device=device)
        self.allowed = torch.zeros(0, -(-vocab // 8), dtype=torch.uint8, device=device)

    def mark(self, by_seat: Mapping[int, Marks]) -> None:
        width, device = self.marks.shape[1], self.marks.device
        self.marks = _with_rows(self.marks, max(by_seat) + 1)
        entries = [
            np.stack(np.broadcast_arrays(places.astype(np.int64) + seat * width, amounts))
            for seat, marks in by_seat.items()
            for places, amounts in _entries(marks, width - BIASES)
        ]
        index, amounts = to_device(np.concatenate(entries, 1), device)
        self.marks.index_fill_(0, to_device(np.array(list(by_seat)), device), 0)
        self.marks.view(-1).index_add_(0, index, amounts.int())

    def allow(self, chunks: Sequence[Chunk]) -> None:
        """In the order in which `draws_of` numbers them."""
        width = self.allowed.shape[1]
        if masks := [_mask(chunk, width) for chunk in chunks if chunk.is_masked]:
            self.allowed = _with_rows(self.allowed, len(masks))
            bits = np.frombuffer(bytearray().join(masks), np.uint8).reshape(-1, width)
            self.allowed[: len(masks)] = to_device(bits, self.allowed.device)

    def empty(self) -> None:
        self.marks, self.allowed = _resized(self.marks, 0), _resized(self.allowed, 0)


def _entries(marks: Marks, vocab: int) -> Iterator[tuple[np.ndarray, np.ndarray | int]]:
    """Places in a seat's row, and what is added there."""
    stops = np.array([token for token in marks.stops if 0 <= token < vocab])
    for tokens, amount in ((np.unique(marks.prompt), IN_PROMPT), (stops, STOPS), (np.array(marks.answer), 1)):
        yield tokens[tokens < vocab], amount
    if marks.biases is not None:
        biases = {token: bias for token, bias in marks.biases.items() if 0 <= token < vocab}
        values, numbers = np.unique(np.fromiter(biases.values(), np.float32), return_inverse=True)
        yield np.fromiter(biases, np.int64), (numbers + 1) << BIAS_SHIFT
        yield vocab + np.arange(len(values) + 1), np.insert(values, 0, marks.other_bias).view(np.int32)


def _mask(chunk: Chunk, width: int) -> bytearray:
    mask = bytearray(b"\xff" * width if chunk.allowed is None else chunk.allowed[:width].ljust(width, b"\0"))
    for token in chunk.banned:
        if 0 <= token < 8 * width:
            mask[token // 8] &= ~(1 << token % 8)
    return mask


def _with_rows(table: Tensor, rows: int) -> Tensor:
    return table if rows <= len(table) else _resized(table, 1 << (rows - 1).bit_length())


def _resized(table: Tensor, rows: int) -> Tensor:
    resized = table.new_empty(rows, table.shape[1])
    resized[: len(table)] = table[:rows]
    take_over(cell_of(table), resized)
    return resized
