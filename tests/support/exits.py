"""Ends an interpreter in each awkward state, and prints what came of it. Each is a fork, to import torch only once."""

import atexit
import gc
import json
import os
import signal
import sys
import threading
from unittest import mock

last_words = []
atexit.register(lambda: [say() for say in last_words])  # before pagedllm registers its own, so that it runs after

import pagedllm  # noqa: E402
import tiny  # noqa: E402

model = tiny.model()
llm = pagedllm.LLM(model, max_model_len=10**6)
PROMPT = {"prompt_token_ids": [5]}
kept = []


def note(call):
    try:
        call()
        outcome = "worked"
    except pagedllm.EngineError as error:
        outcome = str(error)
    os.write(1, json.dumps([case.__name__, outcome]).encode() + b"\n")


def short_call():
    llm.generate(PROMPT, tiny.greedy(3))


def open_stream():
    kept.append(llm.stream(PROMPT, tiny.greedy(10**5)))
    next(kept[-1])


def daemon_in_a_callback():
    inside = threading.Event()

    def stall(input_ids, scores):
        inside.set()
        threading.Event().wait()

    arguments = {**tiny.padded([[5]]), "max_new_tokens": 9, "logits_processor": [stall], "backend": "paged"}
    threading.Thread(target=model.generate, kwargs=arguments, daemon=True).start()
    inside.wait()


def daemon_in_beam_search():
    def beams():
        model.generate(**tiny.padded([[5]]), max_new_tokens=10**4, num_beams=2, backend="paged")

    thread = threading.Thread(target=note, args=[beams], daemon=True)
    thread.start()
    last_words.append(thread.join)
    tiny.eventually(lambda: llm.stats().steps > 9)


def handler_before_ours():
    atexit.register(note, short_call)


def handler_after_ours():
    open_stream()
    last_words.extend([lambda: note(short_call), kept[0].close, llm.close, lambda: pagedllm.disable(model)])


def handler_without_threads():
    """As in Python 3.12."""
    kept.append(llm.stream(PROMPT, tiny.greedy(3)))
    next(kept[0])
    tiny.eventually(lambda: not tiny.engine_threads())
    refusal = RuntimeError("can't create new thread at interpreter shutdown")
    for handler in (lambda: pagedllm.disable(model), kept[0].close, lambda: note(short_call)):
        atexit.register(handler)
    atexit.register(mock.patch("_thread.start_new_thread", side_effect=refusal).start)


def fork_with_an_open_stream():
    open_stream()
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        next(kept[0])
    else:
        signal.alarm(60)
        note(lambda: list(kept[0]))
        note(short_call)


CASES = (
    *(short_call, open_stream, daemon_in_a_callback, daemon_in_beam_search),
    *(handler_before_ours, handler_after_ours, handler_without_threads, fork_with_an_open_stream),
)

short_call()  # once for all, it loads the kernels
tiny.eventually(lambda: not tiny.engine_threads())
gc.freeze()  # or each exit would spend a second on what was imported
for case in CASES:
    if not (process := os.fork()):
        signal.alarm(60)
        case()
        sys.exit()
    if status := os.waitpid(process, 0)[1]:
        sys.exit(f"{case.__name__} ended with {os.waitstatus_to_exitcode(status)}")
