"""Compiling all that some trials will launch, side by side, before they run.

Triton compiles a kernel at its first launch, one at a time. So the trials are first *rehearsed*: each launch only
hands its kernel to a pool of threads. Errors are left for the real run, which knows whose they are.
"""

import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from typing import Any

import triton

from pagedllm_kernels import gpu
from pagedllm_kernels.gpu.rowwise.kernel import GENERATED
from pagedllm_kernels.selfcheck.trial import Judge, Result, Trial

_MOST_THREADS = 8
_QUIET_SECONDS = 1.0  # kernels that are on disk load sooner
_rehearsal = threading.Lock()


class _Rehearser(Judge):
    def hold(self, name: str, kernel: Callable[[], Result], *_: Any) -> Result:
        return kernel()


def compile_for(trials: Sequence[Trial]) -> None:
    # Triton keeps its mode in a context variable, and after Ctrl-C leaves it there, which would break every compile.
    contextvars.copy_context().run(_compile_for, trials)


def _compile_for(trials: Sequence[Trial]) -> None:
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "pagedllm-compiler")
    with _rehearsal, threads, triton.AsyncCompileMode(threads, ignore_errors=True) as compiling:
        with _launches_only_compile():
            for trial in trials:
                with contextlib.suppress(Exception):
                    trial.run(_Rehearser())
        _show_progress(compiling.raw_futures)


@contextlib.contextmanager
def _launches_only_compile() -> Iterator[None]:
    """Those of our kernels, on this thread. Another model's engine may be launching the same ones."""
    rehearsing = threading.get_ident()

    def run(launch: Callable[..., Any], *arguments: Any, warmup: bool, **named: Any) -> Any:
        return launch(*arguments, warmup=warmup or threading.get_ident() == rehearsing, **named)

    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{gpu.__name__}.")]
    found = {id(each): each for module in modules for each in vars(module).values()}
    kernels = [each for each in (*found.values(), *GENERATED) if isinstance(each, triton.JITFunction)]
    for kernel in kernels:
        kernel.run = functools.partial(run, kernel.run)
    try:
        yield
    finally:
        for kernel in kernels:
            del kernel.run


def _show_progress(compiles: list[Future[Any]]) -> None:
    if not wait(compiles, _QUIET_SECONDS).not_done:
        return
    line = f"pagedllm is compiling {len(compiles)} kernels for this GPU and model, which it does only once"
    if sys.stderr is None or not sys.stderr.isatty():
        print(f"{line}.", file=sys.stderr, flush=True)
        return
    for done, _ in enumerate(as_completed(compiles), 1):
        print(f"\r{line}: {done} done", end="\n" * (done == len(compiles)), file=sys.stderr, flush=True)
