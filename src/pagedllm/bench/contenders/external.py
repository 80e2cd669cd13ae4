"""OpenVINO GenAI and vLLM, which run in a new process each time."""

import importlib.util
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from pagedllm.bench.floor import token_values
from pagedllm.bench.processes import run_worker
from pagedllm.bench.runs import AbsentError, Run
from pagedllm.bench.workloads import Workload
from pagedllm.devices import is_gpu

# Otherwise it looks for the machine's outward address, and listens there.
_VLLM_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_VLLM_SPARE = 256  # tokens for each request, since its pages on a CPU hold 128


def openvino(model: Any, workload: Workload, limit: float, environment: Path | None, primed: bool = False) -> Run:
    """It looks for a cached prefix when a request is sent. `primed` holds the others until the first has a token."""
    if environment is None:
        raise AbsentError("make its environment with scripts/setup-openvino, and name it with --openvino")
    command = _python_of(environment)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pagedllm" / "openvino"
    job = {**_job(workload), "cache": str(cache), "threads": torch.get_num_threads(), "primed": primed}
    return Run(**run_worker(command, "run_openvino.py", model, job, limit))


def vllm(model: Any, workload: Workload, limit: float, environment: Path | None) -> Run:
    if environment is None and importlib.util.find_spec("vllm") is None:
        raise AbsentError("it is not installed here; --vllm names another environment")
    command = [sys.executable] if environment is None else _python_of(environment)
    job, variables = _job(workload), dict(_VLLM_ON_LOOPBACK)
    if not is_gpu(model.device):
        # By default it takes most of the machine's memory, and keeps a core away from the model.
        tokens = sum(map(len, workload.prompts)) + sum(workload.answer_lengths) + _VLLM_SPARE * len(workload.prompts)
        job["cache_bytes"] = 2 * tokens * token_values(model) * model.dtype.itemsize
        variables["VLLM_CPU_NUM_OF_RESERVED_CPU"] = "0"
        if (openmp := (environment or Path(sys.prefix)) / "lib" / "libiomp5.so").exists():
            variables["LD_PRELOAD"] = str(openmp.absolute())  # as it asks to be run
    return Run(**run_worker(command, "run_vllm.py", model, job, limit, **variables))


def _python_of(environment: Path) -> list[str]:
    if not (python := environment / "bin" / "python").exists():
        raise AbsentError(f"there is no {python}")
    return [str(python), "-I"]  # isolated, so that PYTHONPATH cannot bring it our transformers


def _job(workload: Workload) -> dict[str, Any]:
    def plain(one: Workload) -> dict[str, Any]:
        return {**asdict(one), "waves": [list(wave) for wave in one.waves]}

    # In a batch, a peer that always guesses would lose by it.
    looks_up = workload.speculative and workload.at_once == 1
    return {**plain(workload), "speculative": looks_up, "warm_up": plain(workload.warm_up)}
