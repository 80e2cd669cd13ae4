"""Running the contenders on one workload in turns, and summing up their runs."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from pagedllm.bench.entries import Contender
from pagedllm.bench.report import Report
from pagedllm.bench.runs import Run, excuse
from pagedllm.bench.timing import tidy
from pagedllm.bench.workloads import Workload


def hold(
    workload: Workload, contenders: Sequence[Contender], rounds: int, report: Report, place: tuple[str, ...]
) -> None:
    """The first contender is pagedllm, and each run of another is compared with its run of the same round.

    The results go to `place` in the report.
    """
    first = contenders[0]
    runs: dict[str, list[Run]] = {contender.name: [] for contender in contenders}
    going = list(contenders)

    def put(name: str, entry: dict[str, Any], last: bool) -> None:
        report.put((*place, "contenders", name), entry)
        if last:
            report.say(_describe(name, entry))

    for index in range(rounds):
        # Every other round goes backwards, so that a steady drift favours nobody.
        for contender in going[:: -1 if index % 2 else 1]:
            tidy()
            try:
                runs[contender.name].append(_checked(contender.run(), workload))
            except Exception as error:  # a peer's failure is a result too
                if contender is first:
                    raise
                going.remove(contender)
                put(contender.name, excuse(error), last=True)
                continue
            done = contender.once or index == rounds - 1
            if index % 2 == 0:  # otherwise pagedllm's run of this round is still to come
                put(contender.name, _sum_up(runs[contender.name], runs[first.name], workload), done)
            if contender.once:
                going.remove(contender)
        for contender in going if index % 2 else ():
            put(contender.name, _sum_up(runs[contender.name], runs[first.name], workload), index == rounds - 1)


def _checked(run: Run, workload: Workload) -> Run:
    if list(map(len, run.answers)) != workload.answer_lengths:
        raise RuntimeError("its answers do not have the lengths that were asked for")
    return run


def _sum_up(runs: list[Run], ours: list[Run], workload: Workload) -> dict[str, Any]:
    best = min(runs, key=lambda run: run.seconds)
    entry: dict[str, Any] = {
        "status": "ran",
        "setting": best.setting,
        "seconds": best.seconds,
        "all_seconds": [run.seconds for run in runs],
        "tokens_per_second": sum(workload.answer_lengths) / best.seconds,
        "answers": len(best.answers),
        **best.counts,
    }
    if best.precision:
        entry["precision"] = best.precision
    if runs is not ours:
        entry["equal_answers"] = min(sum(map(list.__eq__, run.answers, ours[0].answers)) for run in runs)
    if workload.arrivals is not None:
        entry |= _latencies(runs, workload.arrivals)
    elif runs is not ours:
        entry["ratio"] = statistics.median(a.seconds / b.seconds for a, b in zip(runs, ours, strict=False))
    return entry


def _latencies(runs: list[Run], arrivals: list[float]) -> dict[str, dict[str, float]]:
    """Over all the runs. A wait starts when its request was due, even if the engine took it later."""
    streams = [pair for run in runs for pair in zip(arrivals, run.token_times or (), strict=True)]
    waits = {
        "first_token": [times[0] - due for due, times in streams],
        "between_tokens": [after - before for _, times in streams for before, after in itertools.pairwise(times)],
    }
    return {name: {f"p{p}": float(np.percentile(found, p)) for p in (50, 99)} for name, found in waits.items()}


def _describe(name: str, entry: dict[str, Any]) -> str:
    if entry["status"] != "ran":
        return f"  {name:<34}{entry['status']}: {entry['reason']}"
    remarks = []
    if "first_token" in entry:
        for wait in ("first_token", "between_tokens"):
            p50, p99 = (1000 * entry[wait][p] for p in ("p50", "p99"))
            remarks.append(f"{wait.replace('_', ' ')} p50 {p50:,.1f} ms, p99 {p99:,.1f} ms")
    if "ratio" in entry:
        remarks.append(f"pagedllm is {entry['ratio']:.2f}x as fast")
    if entry.get("draft_tokens"):
        remarks.append(f"{entry['accepted_tokens']:,} of {entry['draft_tokens']:,} guesses right")
    if checking := entry.get("checking_seconds"):
        remarks.append(f"checking the weights adds {checking / (entry['seconds'] - checking):.1%}")
    if "equal_answers" in entry:
        remarks.append(f"{entry['equal_answers']} of {entry['answers']} answers equal")
    if "precision" in entry:
        remarks.append(entry["precision"])
    label = f"{name}, {entry['setting']}" if entry["setting"] else name
    line = f"  {label:<34}{entry['seconds']:8.2f} s{entry['tokens_per_second']:10,.1f} tokens/s  {'; '.join(remarks)}"
    return line.rstrip()
