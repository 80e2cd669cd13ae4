"""The trial of the checksum that guards cached pages against edits of the weights."""

from dataclasses import dataclass

import torch

from pagedllm_kernels import gpu, reference
from pagedllm_kernels.selfcheck.trial import CHECKSUM, Inputs, Judge, Trial


@dataclass(frozen=True)
class ChecksumTrial(Trial):
    KERNELS = (CHECKSUM,)

    def run(self, judge: Judge) -> None:
        inputs = Inputs(self.device)
        parts = [inputs.integers(size, high=256).to(torch.uint8) for size in (16, 300_016)]
        judge.hold(
            CHECKSUM,
            lambda: gpu.checksums(parts),
            lambda: reference.checksums(parts),
            lambda actual, expected: "" if torch.equal(actual, expected) else "its sums were not the reference's",
        )
