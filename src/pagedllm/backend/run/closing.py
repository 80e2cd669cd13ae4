"""The closing lines of `pagedllm run`, from the record that each of its processes has left in a folder.

A process without pagedllm runs this file by its path, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

_LANGCHAIN = "Use langchain_pagedllm."
# By the module that made the calls: the mean batch size up to which it gained little, and the change that helps.
CALLERS = {
    "langchain_huggingface.chat_models": (
        1.5,
        f"ChatHuggingFace sends one prompt in each call. {_LANGCHAIN}ChatPagedLLM in its place, and give its batch "
        "method a list.",
    ),
    "langchain_huggingface.llms": (
        4.5,
        "HuggingFacePipeline sends batch_size prompts at a time, which is four by default. "
        f"{_LANGCHAIN}PagedLLM(pipeline=...) in its place, and give its batch method a list.",
    ),
    "llama_index.llms.huggingface": (
        1.5,
        "HuggingFaceLLM sends one prompt at a time. Use llama_index.llms.pagedllm.PagedLLM in its place, and gather "
        "its async calls.",
    ),
    "lm_eval": (1.5, "lm_eval sent one prompt at a time. Give it --batch_size 64."),
    "": (1.5, "calls in a loop are not batched. Pass a batch, give a pipeline a list, or call from threads."),
}


def save(folder: str, name: str, record: Mapping[str, Mapping[str, int]]) -> None:
    """A record is tables of counts. They only rise, so it covers its last version with no need to truncate."""
    with contextlib.suppress(OSError):  # a child may outlive the run
        handle = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(handle, "wb", buffering=0) as file:
            file.write(json.dumps(record).encode())


def note_stranger(folder: str | None, which: str) -> None:
    if folder is not None:
        save(folder, f"{os.getpid()}-stranger", {"strangers": {which: 1}})


def report(folder: str, owner: int) -> None:
    """Once, and only in the process that began the run: a forked one has its exit handlers too."""
    if os.getpid() != owner or not os.path.isdir(folder):
        return
    tables: dict[str, Counter[str]] = defaultdict(Counter)
    for path in Path(folder).iterdir():
        with contextlib.suppress(OSError, ValueError):  # a child that still runs may be writing
            for name, table in json.loads(path.read_bytes()).items():
                tables[name].update(table)
    shutil.rmtree(folder, ignore_errors=True)
    if sys.stderr is not None:  # or print would choose standard output
        with contextlib.suppress(OSError, ValueError):  # the script may have closed it
            print("\n".join(f"pagedllm: {line}" for line in _lines(tables)), file=sys.stderr)


def _lines(tables: dict[str, Counter[str]]) -> list[str]:
    paged, stock, passes = (sum(tables[name].values()) for name in ("paged", "fallbacks", "passes"))
    steps, chunks = tables["steps"], tables["chunks"]
    lines = ["there was no call of generate that could be paged. Calls of pagedllm's own classes are not counted."]
    if paged or stock:
        where = f", in {len(tables['processes'])} processes" if len(tables["processes"]) > 1 else ""
        lines = [f"calls of generate{where}: {paged:,} paged, {stock:,} on stock."]
    lines += [f"{count:,} on stock: {cause}" for cause, count in tables["fallbacks"].most_common()]
    if total := sum(steps.values()):
        lines.append(f"the mean batch size was {sum(chunks.values()) / total:.1f}, over {total:,} steps.")
    has_loop = paged > len(tables["processes"])
    for caller, (most, advice) in CALLERS.items():
        if steps[caller] and chunks[caller] <= most * steps[caller] and (caller or has_loop):
            lines.append(advice)
    if passes:
        lines.append(
            f"forward passes outside generate gained nothing, and there were {passes:,}. To score text, use "
            "LLM.loglikelihood, which batches it and computes a shared context once."
        )
    lines += [f"a process could not import pagedllm, and ran on stock: {which}" for which in tables["strangers"]]
    return lines
