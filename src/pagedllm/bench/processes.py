"""Running one of the scripts in `workers`."""

import copy
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from pagedllm.bench.runs import TooSlowError
from pagedllm.bench.shapes import dtype_name

_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
_START_SECONDS = 900  # for loading, exporting and compiling, which are not timed


def run_worker(
    command: list[str], script: str, model: Any, job: dict[str, Any], limit: float = 0, **variables: str
) -> Any:
    """The result of `script` under the Python that `command` starts. The job also says how to load `model`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not model.name_or_path:
            config = copy.deepcopy(model.config)
            config.architectures = [type(model).__name__]
            config.save_pretrained(folder)
        source = {
            "model": model.name_or_path or name,
            "random_weights": not model.name_or_path,
            "dtype": dtype_name(model.dtype),
            "device": model.device.type,
        }
        files = folder / "job.json", folder / "result.json"
        files[0].write_text(json.dumps({**source, **job, "limit": limit}))
        ended = subprocess.run(
            [*command, Path(__file__).with_name("workers") / script, *files],
            env={**os.environ, **_NO_TELEMETRY, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_START_SECONDS + limit,
        )
        if ended.returncode != 0:
            last_lines = " ".join(line.strip() for line in ended.stderr.strip().splitlines()[-3:])
            raise RuntimeError(f"its process ended with status {ended.returncode}: {last_lines}")
        if (result := json.loads(files[1].read_text())) is None:
            raise TooSlowError(limit)
        return result
