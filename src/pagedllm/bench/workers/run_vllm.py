"""Run a workload on vLLM, with its defaults. This has been run against its CPU build, but never on a GPU."""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch


def main(job: dict[str, Any]) -> dict[str, Any]:
    vllm = importlib.import_module("vllm")
    longest = max(map(len, job["prompts"])) + max(job["answer_lengths"])
    settings: dict[str, Any] = {"load_format": "dummy"} if job["random_weights"] else {}
    if job["device"] == "cuda":
        free, total = torch.cuda.mem_get_info()  # the benchmark's own model is still on the card
        settings["gpu_memory_utilization"] = 0.9 * free / total
    else:
        settings["kv_cache_memory_bytes"] = job["cache_bytes"]
    if job["speculative"]:
        settings["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_max": 4}
    llm = vllm.LLM(job["model"], dtype=job["dtype"], max_model_len=longest + 16, skip_tokenizer_init=True, **settings)

    def answer(prompts: list[list[int]], lengths: list[int]) -> list[list[int]]:
        params = [vllm.SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for n in lengths]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    answer(job["warm_up"]["prompts"], job["warm_up"]["answer_lengths"])
    answers = []
    start = time.perf_counter()
    for wave in job["waves"]:
        answers += answer([job["prompts"][i] for i in wave], [job["answer_lengths"][i] for i in wave])
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "answers": answers, "setting": "other weights" if job["random_weights"] else ""}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
