"""Who runs each workload."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pagedllm.bench.contenders import batching, external, ours, stock
from pagedllm.bench.runs import Run
from pagedllm.bench.settings import PeerName, Settings
from pagedllm.bench.workloads import Workload
from pagedllm.devices import is_gpu

OURS, STOCK, BATCHING, OPENVINO, VLLM = "pagedllm", "stock", "transformers' batching", "OpenVINO GenAI", "vLLM"
PEERS = (OPENVINO, VLLM, BATCHING, STOCK)
BATCHES = ("single", "mixed", "shared")

# These only compare speculation on with speculation off.
ON_AND_OFF = ("quotes", "unmatched", "draft")
# These have models of their own, and only stock for a peer.
KINDS = ("moe", "hybrid")


class Contender(NamedTuple):
    name: str
    run: Callable[[], Run]
    once: bool = False  # it is too slow to repeat


def line_up(model: Any, workload: Workload, settings: Settings, **options: Any) -> list[Contender]:
    """pagedllm with `options` first, and then the others, with the fast ones nearest to it in time."""
    found = [Contender(OURS, partial(ours.run, model, workload, **options))]
    if workload.speculative:
        off = replace(workload, speculative=False)
        found.append(Contender("pagedllm, speculation off", partial(ours.run, model, off)))
    if workload.name in ON_AND_OFF:
        return found

    cpu, plain, together = not is_gpu(model.device), workload.name in BATCHES, workload.arrivals is None
    job = (model, workload, settings.limit_on(model.device))
    # The opposite of the default, which is on for a CPU and off for a GPU.
    invariant = partial(ours.run, model, workload, batch_invariant=not cpu)
    openvino = partial(external.openvino, *job, settings.openvino)
    primed = Contender(f"{OPENVINO}, primed", partial(openvino, primed=True))
    others = (
        (PeerName.OPENVINO, cpu, Contender(OPENVINO, openvino)),
        (PeerName.OPENVINO, cpu and workload.name == "shared", primed),
        (PeerName.INVARIANT, plain, Contender(f"pagedllm, batch_invariant={not cpu}", invariant)),
        (
            PeerName.STREAMER,
            workload.name == "single",
            Contender("pagedllm, with a streamer", partial(ours.streaming, model, workload)),
        ),
        (PeerName.VLLM, together, Contender(VLLM, partial(external.vllm, *job, settings.vllm))),
        (PeerName.TRANSFORMERS, True, Contender(BATCHING, partial(batching.run, *job), once=cpu)),
        (PeerName.STOCK, together, Contender(STOCK, partial(stock.run, *job), once=True)),
    )
    peers = [PeerName.STOCK] if workload.name in KINDS else list(PeerName)
    return found + [contender for name, able, contender in others if able and name in peers and settings.compares(name)]
