"""What pagedllm costs besides the model's arithmetic: empty KV slots, the host's time, and starting."""

import sys
import tempfile
from dataclasses import asdict
from typing import Any

from pagedllm.bench import simulation
from pagedllm.bench.processes import run_worker
from pagedllm.bench.report import Report

# Decoding requests, the context of each, and requests in the queue.
_HOST_CASES = (
    *((requests, 512, 0) for requests in (1, 16, 64, 256, 1024)),
    (256, 512, 100_000),
    (256, 8192, 0),
)


def occupancy(report: Report) -> None:
    full = simulation.occupancy()
    report.put(("occupancy",), asdict(full))
    report.say(
        f"KV slots that hold a token, at lengths of {simulation.SHORTEST} to {simulation.LONGEST:,}: "
        f"paged {full.paged:.1%}, contiguous {full.contiguous:.1%} "
        f"({full.contiguous_exact:.1%} if each final length were known)"
    )


def host(repeats: int, report: Report) -> None:
    report.say("\nhost: microseconds a step, with the model left out")
    report.say("  requests  context   queued  prepare   record")
    rounds = [[simulation.host_step_seconds(*case) for case in _HOST_CASES] for _ in range(repeats)]
    rows = []
    for (requests, context, queued), costs in zip(_HOST_CASES, zip(*rounds, strict=True), strict=True):
        cost = min(costs)
        rows.append({"requests": requests, "context": context, "queued": queued, **cost._asdict()})
        report.say(f"  {requests:8,}{context:9,}{queued:9,}{cost.prepare * 1e6:9,.0f}{cost.record * 1e6:9,.0f}")
    report.put(("host",), rows)


def startup(model: Any, repeats: int, report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"NUMBA_CACHE_DIR": f"{folder}/numba", "TRITON_CACHE_DIR": f"{folder}/triton"}
        # The first process fills the caches for the others.
        for state, times in (("cold", 1), ("cached", repeats)):
            runs = [run_worker([sys.executable], "first_token.py", model, {}, 0, **caches) for _ in range(times)]
            best = min(runs, key=lambda run: run["first_token"])
            report.put(("startup", state), best)
            report.say(
                f"  kernels {state:<7}{best['first_token']:7.2f} s to the first token, "
                f"after {best['import']:.2f} s to import pagedllm"
            )
