"""Time a process's first call, on a model that is already loaded."""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def main(job: dict[str, Any]) -> dict[str, float]:
    dtype = getattr(torch, job["dtype"])
    if job["random_weights"]:
        with torch.device(job["device"]):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job["model"]), dtype=dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype).to(job["device"])
    prompt = torch.arange(1, 33, device=model.device)[None]

    start = time.perf_counter()
    importlib.import_module("pagedllm")
    imported = time.perf_counter()
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, max_new_tokens=1, do_sample=False, backend="paged").tolist()
    return {"import": imported - start, "first_token": time.perf_counter() - imported}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
