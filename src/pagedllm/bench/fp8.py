"""What fp8 pages do to a real model's predictions, beside what bf16 alone does."""

import math
import statistics
from typing import Any

from pagedllm.bench import texts
from pagedllm.bench.report import Report
from pagedllm.llm import LLM
from pagedllm.sampling_params import SamplingParams

_CASES = (("float32", "auto"), ("bfloat16", "auto"), ("bfloat16", "fp8"))


def compare(name: str, report: Report) -> None:
    report.say(f"\nfp8: {name}, predicting each token of a handbook")
    report.say("  weights   pages  perplexity  same likeliest token  mean change in logprob")
    exact = None
    for dtype, pages in _CASES:
        with LLM(name, dtype=dtype, kv_cache_dtype=pages) as llm:
            (output,) = llm.generate(texts.HANDBOOK, SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1))
        found: Any = output.prompt_logprobs
        scores = [each[token].logprob for token, each in zip(output.prompt_token_ids[1:], found[1:], strict=True)]
        best = [min(each, key=lambda token: each[token].rank) for each in found[1:]]
        exact = exact or (scores, best)
        perplexity = math.exp(-statistics.fmean(scores))
        same = statistics.fmean(ours == theirs for ours, theirs in zip(best, exact[1], strict=True))
        change = statistics.fmean(abs(ours - theirs) for ours, theirs in zip(scores, exact[0], strict=True))
        row = {"tokens": len(scores), "perplexity": perplexity, "same": same, "change": change}
        report.put(("fp8", f"{dtype} {pages}"), row)
        report.say(f"  {dtype:<10}{pages:<7}{perplexity:10.2f}{same:22.1%}{change:24.3f}")
