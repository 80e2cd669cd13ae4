"""From the user's model to one that the engine can run."""

import functools
import inspect
from dataclasses import replace
from typing import Any

import pagedllm_kernels
from pagedllm.errors import UnsupportedError
from pagedllm.models import columns, placement
from pagedllm.models.adapters import roster
from pagedllm.models.adapters.slots import Room
from pagedllm.models.layers import attention, latent, positions, rope
from pagedllm.models.modes import without_gradients
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.programs.fusion import Fusion
from pagedllm.models.shadow import make_shadow
from pagedllm.models.split import stages
from pagedllm.models.split.shards import Shard
from pagedllm.models.trials import ladder
from pagedllm.models.trials.probe import FIRST, Probe
from pagedllm.models.trials.support import check_model, refuse, tensor_parallel_ranks
from pagedllm.models.watching.changes import autocast_dtype
from pagedllm.models.watching.survey import Survey, survey
from pagedllm.options import Options
from pagedllm.paging import Paging


@without_gradients
def attach(model: Any, options: Options, keeps_all: bool = False, room: Room | None = None) -> PagedModel:
    """Build and probe the shadow of `model`, for this thread's autocast setting.

    If it `keeps_all`, its windows give no page back. With `room`, each row may have adapters of its own.
    """
    with stages.sharing_logits(model):
        paged = _probed(model, options, room)
    columns.install(paged.shadow)
    # The stages of a pipeline have the same tables, and none knows the others' layers.
    return _placed(paged, options.kv_cache_dtype != "auto", by_window=not keeps_all and paged.stages == 1)


def _probed(model: Any, options: Options, room: Room | None) -> PagedModel:
    check_model(model)
    _check_code(model, code := survey(model), options)
    kernels = pagedllm_kernels.for_device(model.device)
    links = stages.stage_links(model)
    attention.register()
    config = model.config.get_text_config(decoder=True)
    trained = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    split = links is not None or tensor_parallel_ranks(model) or any(isinstance(x, Shard) for x in model.modules())
    adapters = roster.FIXED if room is None else roster.SPLIT if split else roster.make(model, room)
    paged = PagedModel(
        shadow=plain_shadow(model, adapters),
        roster=adapters,
        kernels=pagedllm_kernels.reference,
        kernels_name=ladder.name_of(pagedllm_kernels.reference),
        device=model.device,
        autocast=autocast_dtype(model.device),
        layers=(),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=rope.reach(config) or trained,
        extrapolates=bool(rope.settings(config)),
        keeps_logits="logits_to_keep" in inspect.signature(type(model).forward).parameters,
        runs_user_code=code.has_user_code,
        needs_trials=code.has_user_code and not options.per_token_hooks,
        fusable=not code.functions,
        stages=1 if links is None else links.stages,
        has_head=links is None or links.is_last,
        paging=Paging(rope=next(iter(rope.by_length(config)), None), adapted=bool(adapters.sites)),
    )
    # On the reference kernels, so that no model is refused for a fault of the faster ones.
    probe = Probe(model, paged)
    paged = probe.discover(paged)
    new_shadow, tried = functools.partial(plain_shadow, model, adapters), paged.needs_trials or code.remote
    fusion = Fusion(paged, new_shadow)
    # The trial's tolerance would hide a slight mixing, above all in half precision. A stage sees only its own layers.
    if not options.per_token_hooks and links is None:
        if fusion.mixing:
            raise refuse(model, f"{fusion.mixing[0]} mixes tokens outside attention, or goes by their place in the row")
        if tried or not fusion.is_complete:
            probe.check_independence(paged)
    if kernels is not pagedllm_kernels.reference:
        paged = ladder.Ladder(model, paged, probe, new_shadow, options).fastest(kernels, fusion)
    if tried:
        Probe(model, paged, FIRST).check(paged)
    if options.batch_invariant and not paged.invariant:
        if faults := ladder.describe_faults(paged.choices):
            raise UnsupportedError(f"batch_invariant=True needs kernels that failed their check. {faults}")
        cause = next(iter(paged.report.gaps()), "the model has code of your own, or none of its layers is fused")
        raise UnsupportedError(
            f"batch_invariant=True needs the kernels to do all of the model's sums, but {cause}. Leave the option out."
        )
    ladder.warn_of_faults(paged.choices)
    return paged


def _check_code(model: Any, code: Survey, options: Options) -> None:
    if code.lost:
        raise refuse(model, f"{code.lost[0]} has been patched, and the kernels would take its place")
    if code.hooks and not options.per_token_hooks:
        more = f" and {len(code.hooks) - 1} more" if len(code.hooks) > 1 else ""
        raise refuse(
            model,
            f"it has {code.hooks[0]}{more}. The engine packs the tokens of all rows and steps into one row, so code "
            "that goes by shape, position or the caller's context would change the answer. If yours treats each token "
            "alone, say so with per_token_hooks=True, in pagedllm.enable or LLM",
        )


def plain_shadow(model: Any, adapters: roster.Roster = roster.FIXED) -> Any:
    """One whose attention is the step's, and whose layers run their own code."""
    shadow = make_shadow(model, attention.NAME)
    adapters.install(shadow)
    latent.install(shadow)
    positions.install(shadow)
    if rope.by_length(model.config.get_text_config(decoder=True)) and not rope.install(shadow):
        raise refuse(model, "its RoPE depends on the length, but is not computed by transformers' own module")
    return shadow


def _placed(paged: PagedModel, fp8: bool, by_window: bool) -> PagedModel:
    layers = [replace(layer, cache_dtype=pagedllm_kernels.FP8 if fp8 else None) for layer in paged.layers]
    placed = placement.place(layers, paged.kernels, by_window)
    layers = [replace(layer, table=place.table) for layer, place in zip(layers, placed.places, strict=True)]
    state_bytes = sum(state.bytes for mixer in paged.mixers for state in mixer.states)
    token_bytes = sum(sum(placement.token_bytes(shelf, paged.kernels)) for shelf in placed.shelves)
    paging = replace(paged.paging, windows=placed.windows, state_tokens=-(-state_bytes // token_bytes))
    return replace(paged, layers=layers, placement=placed, paging=paging)
