"""From the fastest way to run a model down to plain PyTorch: the first that gives stock's logits is taken."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pagedllm.devices import is_gpu
from pagedllm.models import agreement, experts, fusion, linears, mixers
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.probe import Probe
from pagedllm.options import Options
from pagedllm_kernels import Kernels, Linear
from pagedllm_kernels.selfcheck.needs import AttentionShape, Choice, Needs, Selection

_NAMES = {"gpu": "Triton", "cpu": "Numba", "reference": "plain PyTorch"}
_PLAIN, _OWN_CODE = _NAMES["reference"], "the model's own code"


def name_of(kernels: Kernels) -> str:
    return _NAMES[kernels.__name__.rpartition(".")[2]]


class Ladder:
    """All ranks take the same rungs, since they agree on the kernels' faults and see the same logits."""

    def __init__(
        self, model: Any, plain: PagedModel, probe: Probe, new_shadow: Callable[[], Any], options: Options
    ) -> None:
        """`plain` has passed the probe on the reference kernels."""
        self._model, self._plain, self._probe, self._new_shadow = model, plain, probe, new_shadow
        self._options = options

    def fastest(self, kernels: Kernels) -> PagedModel:
        name, choose = name_of(kernels), self._chooser(kernels)
        failed: dict[str, Choice] = {}
        # The stages of a pipeline run the probe together, whatever layers each has.
        fusable = not self._plain.mixers and (any(self._fusable(self._plain.shadow)) or self._plain.stages > 1)
        for fuse in (True, False) if fusable and self._plain.fusable else (False,):
            shadow = self._new_shadow()
            selection = choose(self._needs(shadow, fuse))
            failed |= {choice.job: choice for choice in selection.choices if choice.failed}
            if fuse and not selection.fuses:
                continue
            paged = self._equipped(shadow, selection, fuse, triton=bool(selection.choices))
            # Another thread may have edited a weight since stock's logits were taken, so one failure is not final.
            if not (fault := self._probe.fault(paged) and Probe(self._model, self._plain).fault(paged)):
                choices = {choice.job: choice for choice in selection.choices or _unchecked(name)}
                if paged.fused:
                    choices["fused layers"] = Choice("fused layers", name, "they give stock's logits")
                elif fusable and not self._plain.fusable:
                    choices["fused layers"] = Choice("fused layers", _OWN_CODE, "a library's function has been patched")
                choices |= failed
                attends = choices["attention" if "attention" in choices else "unsplit attention"].kernel != _PLAIN
                return replace(paged, kernels_name=name if attends else _PLAIN, choices=tuple(choices.values()))
            # A layer can also have the shape that we know, and yet compute something else.
            job = "fused layers" if fuse else f"{name} kernels"
            failed[job] = Choice(job, _OWN_CODE if fuse else _PLAIN, fault, failed=True)
        return replace(self._plain, choices=tuple(choice._replace(kernel=_PLAIN) for choice in failed.values()))

    def _chooser(self, kernels: Kernels) -> Callable[[Needs], Selection]:
        if kernels is not sys.modules.get("pagedllm_kernels.gpu"):
            return lambda _: Selection(kernels)
        from pagedllm_kernels.selfcheck.choice import SelfCheck

        return SelfCheck(functools.partial(agreement.of_all_ranks, self._model)).choose

    def _fusable(self, shadow: Any) -> list[Any]:
        return fusion.recognise(shadow, self._plain.layers)

    def _needs(self, shadow: Any, fuse: bool) -> Needs:
        plain = self._plain
        found = self._fusable(shadow) if fuse else [None] * len(plain.layers)
        layers = [
            (layer, shape)
            for layer, probed in zip(found, self._probe.shapes, strict=True)
            for shape in self._with_pages(probed)
        ]
        head = shadow.get_output_embeddings()
        return Needs(
            attention=[shape for _, shape in layers],
            own_layers=[shape for layer, shape in layers if layer is None],
            fused_layers=[(layer, shape) for layer, shape in layers if layer is not None],
            head=Linear(head.weight, head.bias) if all(found) and linears.suits(head) else None,
            experts=[(part, plain.autocast or part.weight.dtype) for part in experts.parts(shadow)],
            logits=self._probe.logits if plain.has_head else None,
            invariant=self._options.batch_invariant and fuse,
        )

    def _with_pages(self, probed: AttentionShape) -> list[AttentionShape]:
        """With the probe's pages, and with the pool's."""
        options = self._options
        return [probed, probed._replace(page_size=options.block_size, fp8=options.kv_cache_dtype != "auto")]

    def _equipped(self, shadow: Any, selection: Selection, fuse: bool, triton: bool) -> PagedModel:
        plain, kernels, invariant = self._plain, selection.kernels, self._options.batch_invariant and fuse
        count, whole = fusion.install(shadow, kernels, plain.layers, invariant) if fuse else (0, False)
        whole = whole and selection.takes_head
        if selection.takes_experts and plain.fusable:
            experts.install(shadow, kernels)
        # On a GPU, a launch from Python costs more than our linear kernel gains.
        if plain.fusable and not (triton or is_gpu(plain.device)):
            linears.install(shadow, kernels, invariant)
        elif whole:
            linears.install(shadow.get_output_embeddings(), kernels, invariant)
        mixers.install(shadow, plain.mixers)
        invariant = invariant and whole and not plain.runs_user_code
        return replace(plain, shadow=shadow, kernels=kernels, fused=count > 0, invariant=invariant)


def _unchecked(name: str) -> list[Choice]:
    return [Choice("attention", name, "it gives stock's logits")]


def describe_faults(choices: Sequence[Choice]) -> str:
    """A sentence for each cause."""
    by_cause: dict[str, list[str]] = {}
    for choice in choices:
        if choice.failed:
            by_cause.setdefault(choice.reason, []).append(f"{choice.job} (now {choice.kernel})")
    return " ".join(f"For {', '.join(jobs)}: {cause}." for cause, jobs in by_cause.items())


def warn_of_faults(choices: Sequence[Choice]) -> None:
    if faults := describe_faults(choices):
        warnings.warn(f"pagedllm has replaced kernels that failed its check, and may be slower. {faults}", stacklevel=2)
