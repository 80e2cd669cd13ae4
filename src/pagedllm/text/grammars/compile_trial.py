"""Compiling a grammar first in a process that may die, since no count foretells all that llguidance multiplies."""

import functools
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from pagedllm.errors import LimitError
from pagedllm.text.grammars.deep_stack import STACK_BYTES

_SECONDS = 5  # of CPU time, so that a busy machine refuses no more than an idle one
_BYTES = 1 << 30
# Only a long grammar can be costly, or one that combines constraints. A keyword may be spelled with escapes.
_SHORT = 5_000
_COMBINES = re.compile(r'\$ref|Of"|patternProperties|[&~]|\\u00[2-7]')

_PROGRAM = """
import resource, sys, threading
folder, seconds, memory, stack = sys.argv[1], *map(int, sys.argv[2:])
sys.path.append(folder)
from llguidance import LLMatcher, LLTokenizer
grammar, vocabulary = sys.stdin.buffer.read().decode(), LLTokenizer("byte")
for kind, limit in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, memory + stack):
    resource.setrlimit(kind, (limit, limit))
threading.stack_size(stack)
print("started", flush=True)
threading.Thread(target=lambda: LLMatcher(vocabulary, grammar, log_level=0).compute_bitmask()).start()
"""


def check_cost(subject: str, grammar: str, library: Any) -> None:
    if (len(grammar) > _SHORT or _COMBINES.search(grammar)) and _dies(grammar, Path(library.__file__).parents[1]):
        raise LimitError(
            f"{subject} takes more than {_SECONDS} seconds or {_BYTES >> 20:,} MB to compile. "
            "Shorten it, or combine fewer constraints."
        )


@functools.lru_cache(maxsize=32)
def _dies(grammar: str, folder: Path) -> bool:
    """False also where no such process can be had, as on Windows. The other limits still hold there."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return False
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, (folder, _SECONDS, _BYTES, STACK_BYTES))]
    # The trial's vocabulary is only bytes, and an unknown token would end it early.
    text = re.sub(r"<\[\d+\]>", "<[0]>", grammar).encode(errors="replace")
    try:
        # In a session of its own, or a Ctrl-C that the caller handles would pass for its death.
        ended = subprocess.run(command, input=text, capture_output=True, start_new_session=True, check=False)
    except OSError:
        return False
    return ended.stdout.startswith(b"started") and ended.returncode != 0
