"""What a model's steps will ask of the kernels, and what they get. This file alone can be imported without Triton."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from pagedllm_kernels.contract import Experts, Kernels, Linear
from pagedllm_kernels.program import Program, StateName


class AttentionShape(NamedTuple):
    """All that a call of attention is compiled for."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    query_dim: int
    key_dim: int
    value_dim: int
    page_size: int
    fp8: bool = False
    windowed: bool = False
    chunked: bool = False
    capped: bool = False
    sinks: bool = False
    slopes: bool = False


class Logits(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    vocab: int


class StateForm(NamedTuple):
    shape: tuple[int, ...]  # for one request
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Needs:
    attention: Sequence[AttentionShape] = ()
    own_layers: Sequence[AttentionShape] = ()  # of those that run the model's own code
    programs: Sequence[Program] = ()  # the shapes of their attention are among `attention`
    states: Mapping[StateName, StateForm] = field(default_factory=dict)  # those that the programs name
    head: Linear | None = None
    experts: Sequence[tuple[Experts, torch.dtype]] = ()  # each with the dtype of its input
    logits: Logits | None = None
    invariant: bool = False


class Choice(NamedTuple):
    job: str
    kernel: str
    reason: str
    failed: bool = False  # a faster kernel did, and `reason` says how


class Selection(NamedTuple):
    kernels: Kernels
    choices: Sequence[Choice] = ()
    fuses: bool = True
    takes_head: bool = True
    takes_experts: bool = True
