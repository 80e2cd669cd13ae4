"""From the user's model to one that the engine can run."""

import inspect
from typing import Any

import pagedllm_kernels
from pagedllm.models import attention
from pagedllm.models.changes import autocast_dtype
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.probe import probe
from pagedllm.models.shadow import make_shadow, runs_user_code
from pagedllm.models.support import check_model, rope_settings


def attach(model: Any) -> PagedModel:
    """Build and probe the shadow of `model`, for this thread's autocast setting."""
    check_model(model)
    attention.register()
    shadow = make_shadow(model, attention.NAME)
    opaque = any(map(runs_user_code, shadow.modules()))
    kernels = pagedllm_kernels.for_device(model.device)
    if hasattr(kernels, "linear"):
        from pagedllm.models import cpu_linear  # brings in Numba

        cpu_linear.install(shadow)

    config = model.config.get_text_config(decoder=True)
    unprobed = PagedModel(
        shadow=shadow,
        kernels=kernels,
        device=model.device,
        autocast=autocast_dtype(model.device),
        layers=(),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=getattr(config, "max_position_embeddings", None),
        extrapolates=bool(rope_settings(config)),
        keeps_logits="logits_to_keep" in inspect.signature(type(model).forward).parameters,
        runs_user_code=opaque,
    )
    return probe(model, unprobed)
