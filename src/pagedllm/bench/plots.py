"""Charts of what results.json holds. Each panel has a scale of its own, which starts at zero."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from pagedllm.bench.entries import BATCHES, OURS, PEERS

_OUR_COLOUR, _MODE_COLOUR, _PEER_COLOUR, _FLOOR_COLOUR = "#1f6feb", "#9ec1fa", "#aab2bb", "#24292f"
# A fixed salt and no date, so that the same results give the same file.
_STYLE: Any = {"font.size": 10, "svg.hashsalt": "pagedllm"}


def draw(results: dict[str, Any], folder: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        for name, figure in figures(results).items():
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None})


def figures(results: dict[str, Any]) -> dict[str, Figure]:
    found, chip = results.get("workloads", {}), results["machine"]["chip"]
    charts = {
        f"batches-{case}": _times({name: batches[name] for name in BATCHES if name in batches}, chip, (OURS, *PEERS))
        for case, batches in results.get("batches", {}).items()
    }
    if text := {name: facts for name, facts in found.items() if "copied" in facts}:
        names = dict.fromkeys(name for facts in text.values() for name in facts["contenders"])
        charts["text"] = _times(text, chip, tuple(names))
    if "arrivals" in found:
        charts["arrivals"] = _latencies(found["arrivals"], chip)
    return charts


def _times(workloads: dict[str, Any], chip: str, order: tuple[str, ...]) -> Figure:
    entries = [facts["contenders"] for facts in workloads.values()]
    names = [name for name in order if any(name in one and one[name]["status"] != "absent" for one in entries)]
    models = {facts["model"] for facts in workloads.values()}
    subject = f"{min(models).split('/')[-1]}; {chip}" if len(models) == 1 else chip
    figure, panels = _panels(len(workloads), names, f"Seconds to answer, shorter is better\n{subject}")
    for panel, (name, facts) in zip(panels, workloads.items(), strict=True):
        requests = f"{facts['requests']} request{'s' * (facts['requests'] != 1)}"
        model = "" if len(models) == 1 else f"\n{facts['model'].split('/')[-1]}"
        panel.set_title(f"{name}: {requests}\n{facts['tokens_in']:,} tokens in, {facts['tokens_out']:,} out{model}")
        _bars(panel, names, facts["contenders"], lambda entry: entry["seconds"], "{:,.1f}", facts.get("floor"))
    return figure


def _latencies(facts: dict[str, Any], chip: str) -> Figure:
    names = [name for name, entry in facts["contenders"].items() if entry["status"] != "absent"]
    subject = f"{facts['model'].split('/')[-1]}; {chip}"
    figure, panels = _panels(4, names, f"Milliseconds of waiting with timed arrivals, shorter is better\n{subject}")
    measures = [(wait, p) for wait in ("first_token", "between_tokens") for p in ("p50", "p99")]
    for panel, (wait, p) in zip(panels, measures, strict=True):
        panel.set_title(f"{wait.replace('_', ' ')}, {p}")
        _bars(panel, names, facts["contenders"], lambda entry, wait=wait, p=p: 1000 * entry[wait][p], "{:,.0f}", None)
    return figure


def _panels(count: int, names: list[str], title: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(8, 2 + 2.6 * count), 1.7 + 0.36 * len(names)), layout="constrained")
    figure.suptitle(title, fontsize=11, fontweight="bold")
    panels = figure.subplots(1, count, sharey=True, squeeze=False)[0]
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    for panel in panels:
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
        panel.set_xticks([])
    return figure, panels


def _bars(panel: Any, names: list[str], entries: Any, value: Any, form: str, floor: float | None) -> None:
    values = {name: value(entry) for name, entry in entries.items() if name in names and entry["status"] == "ran"}
    widest = max(*values.values(), floor or 0)
    panel.set_xlim(0, 1.25 * widest)
    panel.title.set_fontsize(10)
    for row, name in enumerate(names):
        if name in values:
            colour = _OUR_COLOUR if name == OURS else _PEER_COLOUR if name in PEERS else _MODE_COLOUR
            panel.barh(row, values[name], height=0.68, color=colour)
            left, weight = max(values[name], floor or 0) + 0.02 * widest, "bold" if name == OURS else "normal"
            panel.text(left, row, form.format(values[name]), va="center", fontweight=weight)
        elif name in entries:
            panel.text((floor or 0) + 0.02 * widest, row, entries[name]["status"], va="center", style="italic")
    if floor is not None:
        panel.axvline(floor, color=_FLOOR_COLOUR, linestyle="--", linewidth=1)
        below = {"xycoords": ("data", "axes fraction"), "xytext": (-3, -3), "textcoords": "offset points"}
        panel.annotate(f"floor {form.format(floor)}", (floor, 0), va="top", fontsize=9, color=_FLOOR_COLOUR, **below)
