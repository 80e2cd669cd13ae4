"""OpenVINO GenAI and vLLM, which run in a new process each time."""

import importlib.util
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from pagedllm.bench.processes import run_worker
from pagedllm.bench.runs import AbsentError, Run
from pagedllm.bench.workloads import Workload


def openvino(model: Any, workload: Workload, limit: float, environment: Path | None, primed: bool = False) -> Run:
    """It looks for a cached prefix when a request is sent. `primed` holds the others until the first has a token."""
    if environment is None:
        raise AbsentError("make its environment with scripts/setup-openvino, and name it with --openvino")
    if not (python := environment / "bin" / "python").exists():
        raise AbsentError(f"there is no {python}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pagedllm" / "openvino"
    job = {**_job(workload), "cache": str(cache), "threads": torch.get_num_threads(), "primed": primed}
    # Isolated, so that PYTHONPATH cannot bring it our transformers.
    return Run(**run_worker([str(python), "-I"], "run_openvino.py", model, job, limit))


def vllm(model: Any, workload: Workload, limit: float) -> Run:
    if importlib.util.find_spec("vllm") is None:
        raise AbsentError("it is not installed")
    return Run(**run_worker([sys.executable], "run_vllm.py", model, _job(workload), limit))


def _job(workload: Workload) -> dict[str, Any]:
    def plain(one: Workload) -> dict[str, Any]:
        return {**asdict(one), "waves": [list(wave) for wave in one.waves]}

    # In a batch, a peer that always guesses would lose by it.
    looks_up = workload.speculative and workload.at_once == 1
    return {**plain(workload), "speculative": looks_up, "warm_up": plain(workload.warm_up)}
