"""From the fastest way to run a model down to plain PyTorch: the first that gives stock's logits is taken."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pagedllm.devices import is_gpu
from pagedllm.models.layers import experts, linears, mixers
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.programs.fusion import Fusion
from pagedllm.models.programs.install import install
from pagedllm.models.programs.runs import LayerRun
from pagedllm.models.split import agreement
from pagedllm.models.trials.probe import Probe
from pagedllm.options import Options
from pagedllm_kernels import Kernels
from pagedllm_kernels.selfcheck.needs import AttentionShape, Choice, Needs, Selection, StateForm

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

    def fastest(self, kernels: Kernels, fusion: Fusion) -> PagedModel:
        name, choose = name_of(kernels), self._chooser(kernels)
        failed: dict[str, Choice] = {}
        # The stages of a pipeline run the probe together, whatever layers each has.
        fusable = self._plain.fusable and (fusion.has_layers or self._plain.stages > 1)
        for fuse in (True, False) if fusable else (False,):
            shadow = self._new_shadow()
            runs, whole = (fusion.runs(shadow), fusion.has_all_sums(shadow)) if fuse else ([], False)
            selection = choose(self._needs(shadow, runs, fusion.own_attentions() if fuse else None, whole))
            failed |= {choice.job: choice for choice in selection.choices if choice.failed}
            if fuse and not selection.fuses:
                continue
            report = fusion.report(shadow, fuse)
            paged = replace(self._equipped(shadow, selection, runs, whole), report=report)
            # Another thread may have edited a weight since stock's logits were taken, so one failure is not final.
            if not (fault := self._probe.fault(paged) and Probe(self._model, self._plain).fault(paged)):
                choices = {choice.job: choice for choice in selection.choices or _unchecked(name)}
                if paged.fused:
                    choices["fused layers"] = Choice("fused layers", name, "they give stock's logits")
                elif not self._plain.fusable:
                    choices["fused layers"] = Choice("fused layers", _OWN_CODE, "a library's function has been patched")
                choices |= failed
                attends = choices["attention" if "attention" in choices else "unsplit attention"].kernel != _PLAIN
                return replace(paged, kernels_name=name if attends else _PLAIN, choices=tuple(choices.values()))
            job = "fused layers" if fuse else f"{name} kernels"
            failed[job] = Choice(job, _OWN_CODE if fuse else _PLAIN, fault, failed=True)
        return replace(self._plain, choices=tuple(choice._replace(kernel=_PLAIN) for choice in failed.values()))

    def _chooser(self, kernels: Kernels) -> Callable[[Needs], Selection]:
        if kernels is not sys.modules.get("pagedllm_kernels.gpu"):
            return lambda _: Selection(kernels)
        from pagedllm_kernels.selfcheck.choice import SelfCheck

        return SelfCheck(functools.partial(agreement.of_all_ranks, self._model)).choose

    def _needs(self, shadow: Any, runs: Sequence[LayerRun], own: Sequence[int] | None, whole: bool) -> Needs:
        """`own` has the places of the calls of attention that no program makes, unless that is all of them."""
        plain, shapes = self._plain, [self._with_pages(probed) for probed in self._probe.shapes]
        return Needs(
            attention=[shape for pair in shapes for shape in pair],
            own_layers=[shape for place, pair in enumerate(shapes) if own is None or place in own for shape in pair],
            programs=[run.program for run in runs],
            states={
                (mixer.name, place): StateForm(state.shape, state.dtype)
                for mixer in plain.mixers
                for place, state in enumerate(mixer.states)
            },
            head=linears.read(shadow.get_output_embeddings()) if whole else None,
            experts=[(part, plain.autocast or part.weight.dtype) for part in experts.parts(shadow)],
            logits=self._probe.logits if plain.has_head else None,
            invariant=bool(self._options.batch_invariant and runs),
        )

    def _with_pages(self, probed: AttentionShape) -> list[AttentionShape]:
        """With the probe's pages, and with the pool's."""
        options = self._options
        return [probed, probed._replace(page_size=options.block_size, fp8=options.kv_cache_dtype != "auto")]

    def _equipped(self, shadow: Any, selection: Selection, runs: Sequence[LayerRun], whole: bool) -> PagedModel:
        """`whole` says that the kernels can do all of the model's sums."""
        plain, kernels, asked = self._plain, selection.kernels, self._options.batch_invariant
        on_triton = bool(selection.choices) or is_gpu(plain.device)
        # On a CPU it costs nothing. On a GPU its cost has not been measured.
        invariant = bool(runs) and (not on_triton if asked is None else asked)
        whole = whole and selection.takes_head
        mixers.install(shadow, plain.mixers)
        for run in runs:
            install(shadow, run, kernels, invariant)
        if selection.takes_experts and plain.fusable:
            experts.install(shadow, kernels)
        # On a GPU, a launch from Python costs more than our linear kernel gains.
        if plain.fusable and (not on_triton or (whole and invariant)):
            linears.install(shadow, kernels, invariant)
        elif whole:
            linears.install(shadow.get_output_embeddings(), kernels, invariant)
        invariant = invariant and whole and not plain.runs_user_code
        return replace(plain, shadow=shadow, kernels=kernels, fused=bool(runs), invariant=invariant)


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
