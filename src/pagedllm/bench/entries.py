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
from pagedllm.models.loading import load_model

OURS, STOCK, BATCHING, OPENVINO, VLLM = "pagedllm", "stock", "transformers' batching", "OpenVINO GenAI", "vLLM"
PEERS = (OPENVINO, VLLM, BATCHING, STOCK)
BATCHES = ("single", "mixed", "shared")

# These only compare speculation on with speculation off.
ON_AND_OFF = ("quotes", "unmatched", "draft")
# These have models of their own, and only stock for a peer.
KINDS = ("moe", "hybrid")
_CPU_LIMIT, _GPU_LIMIT = 600, 30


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
    job = (model, workload, settings.limit or (_CPU_LIMIT if cpu else _GPU_LIMIT))
    invariant = partial(ours.run, model, workload, batch_invariant=True)
    openvino = partial(external.openvino, *job, settings.openvino)
    primed = Contender(f"{OPENVINO}, primed", partial(openvino, primed=True))
    others = (
        (PeerName.OPENVINO, cpu, Contender(OPENVINO, openvino)),
        (PeerName.OPENVINO, cpu and workload.name == "shared", primed),
        (PeerName.BFLOAT16, cpu and plain, Contender("pagedllm, bfloat16", partial(_in_bfloat16, model, workload))),
        (PeerName.INVARIANT, plain, Contender("pagedllm, batch_invariant", invariant)),
        (
            PeerName.STREAMER,
            workload.name == "single",
            Contender("pagedllm, with a streamer", partial(ours.streaming, model, workload)),
        ),
        (PeerName.VLLM, together, Contender(VLLM, partial(external.vllm, *job))),
        (PeerName.TRANSFORMERS, True, Contender(BATCHING, partial(batching.run, *job), once=cpu)),
        (PeerName.STOCK, together, Contender(STOCK, partial(stock.run, *job), once=True)),
    )
    peers = [PeerName.STOCK] if workload.name in KINDS else list(PeerName)
    return found + [contender for name, able, contender in others if able and name in peers and settings.compares(name)]


def _in_bfloat16(model: Any, workload: Workload) -> Run:
    return ours.run(load_model(model.name_or_path, "bfloat16"), workload)
