"""Stopping the model when a chain's synchronous stream is closed.

LangChain does not pass `close` on. A later step, such as a parser, reads its input to the end for its trace instead,
and the only sign of that is on the stack. Should that sign go, the model runs on to its end and nothing else changes.
"""

import inspect
import itertools
from collections.abc import Generator
from contextlib import closing
from typing import Any, TypeVar

Chunk = TypeVar("Chunk")
_TEE: type = type(itertools.tee(())[0])


def until_abandoned(chunks: Any) -> Generator[Chunk]:
    is_separate = _is_only_for_a_trace()  # begun while a chain closes, as by a listener, so it is still wanted
    with closing(chunks):
        for chunk in chunks:
            yield chunk
            if not is_separate and _is_only_for_a_trace():
                raise GeneratorExit  # and not an ordinary end, or a cut answer would pass for a whole one


def _is_only_for_a_trace() -> bool:
    """Whether the step that asks for a chunk has given up its own unfinished output."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "tee_peer":  # behind that, another branch may still read
        if frame.f_code.co_name == "_transform_stream_with_config":
            output = frame.f_locals.get("iterator")
            if inspect.isgenerator(output) and inspect.getgeneratorstate(output) == inspect.GEN_SUSPENDED:
                return True
            # A passthrough's output is its input, which has not ended. So this loop can only be the one for the trace.
            if isinstance(output, _TEE) and "ichunk" in frame.f_locals:
                return True
        frame = frame.f_back
    return False
