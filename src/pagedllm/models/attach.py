"""From the user's model to one that the engine can run."""

import contextlib
import inspect
from dataclasses import replace
from typing import Any

import pagedllm_kernels
from pagedllm.errors import UnsupportedError
from pagedllm.models import attention
from pagedllm.models.changes import autocast_dtype
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.probe import Probe
from pagedllm.models.shadow import make_shadow
from pagedllm.models.support import check_model, rope_settings
from pagedllm.models.user_code import has_user_code


def attach(model: Any) -> PagedModel:
    """Build and probe the shadow of `model`, for this thread's autocast setting."""
    check_model(model)
    attention.register()
    config = model.config.get_text_config(decoder=True)
    paged = PagedModel(
        shadow=make_shadow(model, attention.NAME),
        kernels=pagedllm_kernels.for_device(model.device),
        device=model.device,
        autocast=autocast_dtype(model.device),
        layers=(),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=getattr(config, "max_position_embeddings", None),
        extrapolates=bool(rope_settings(config)),
        keeps_logits="logits_to_keep" in inspect.signature(type(model).forward).parameters,
        runs_user_code=has_user_code(model),
    )
    return _attach_to_cpu(model, paged) if hasattr(paged.kernels, "linear") else Probe(model, paged).discover(paged)


def _attach_to_cpu(model: Any, plain: PagedModel) -> PagedModel:
    from pagedllm.models import cpu_decoder, cpu_linear  # these bring in Numba

    cpu_linear.install(plain.shadow)
    probe = Probe(model, plain)
    plain = probe.discover(plain)
    fused = replace(plain, shadow=make_shadow(model, attention.NAME), fused=True)
    if cpu_decoder.install(fused.shadow, fused.layers):
        cpu_linear.install(fused.shadow)
        # A layer can have the shape that we know and yet compute something else.
        with contextlib.suppress(UnsupportedError):
            probe.check(fused)
            return fused
    return plain
