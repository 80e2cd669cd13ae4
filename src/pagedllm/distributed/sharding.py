"""Loading one rank's part of a checkpoint.

transformers' loader reads only the local slice of a parameter that is a DTensor, and nothing of a module that is
gone. So the model is marked up while it is still empty, and afterwards its DTensors become plain tensors.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from pagedllm.distributed import layout
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.models import loading, private_names
from pagedllm.models.split import shards, stages
from pagedllm.models.split.links import Links
from pagedllm.options import Options

_WRAPPERS = {
    "inputs": shards.Summed,
    "experts": shards.Summed,
    "whole_inputs": shards.SplitAndSummed,
    "gathered": shards.Gathered,
    "vocabulary": shards.SplitVocabulary,
}
_HUB_DEFAULTS = {
    "cache_dir": None,
    "force_download": False,
    "proxies": None,
    "local_files_only": False,
    "token": None,
    "revision": "main",
    "subfolder": "",
}


@dataclass(frozen=True)
class Checkpoint:
    """The arguments of `LLM` that name a model."""

    name: str
    dtype: str | torch.dtype
    trust_remote_code: bool
    model_kwargs: dict[str, Any]

    def outline(self) -> Any:
        model = loading.load_outline(self.name, self.dtype, self.trust_remote_code, self.model_kwargs)
        # As from_pretrained does it: the defaults may also be given, or lie in config.json.
        hub = {name: self.model_kwargs.get(name, default) for name, default in _HUB_DEFAULTS.items()}
        given = self.model_kwargs.get("generation_config")
        model.adjust_generation_fn(given, True, None, self.name, trust_remote_code=False, **hub)
        return model


def load_shard(checkpoint: Checkpoint, options: Options, device: torch.device) -> tuple[Any, Links]:
    """Every rank of the default process group calls this."""
    sizes = (options.pipeline_parallel_size, options.tensor_parallel_size)
    links = Links(init_device_mesh(device.type, sizes, mesh_dim_names=("stages", "shards")))
    outline = checkpoint.outline()
    styles = layout.splits(outline) if links.shards > 1 else {}
    copies = layout.kv_copies(outline, links.shards) if styles else {}
    meshes = {1: links.mesh["shards"]}  # by how many ranks hold each slice
    for count in sorted(set(copies.values()) - {1}):
        shape, names = (sizes[0], sizes[1] // count, count), ("stages", "heads", "copies")
        meshes[count] = init_device_mesh(device.type, shape, mesh_dim_names=names)["heads"]
    stock = type(outline)

    def mark_up(model: Any, *arguments: Any, **named: Any) -> None:
        stock.__init__(model, *arguments, **named)
        _drop_other_stages(model, links)
        for name, module in model.named_modules():
            if name in styles:
                owner, _, part = name.rpartition(".")
                _mark(module, styles[name], meshes[copies.get(owner, 1) if part in ("k_proj", "v_proj") else 1])
            if name in copies and hasattr(module, "num_key_value_groups"):
                module.num_key_value_groups //= copies[name]

    marked: Any = type(stock.__name__, (stock,), {"__init__": mark_up, "__module__": stock.__module__})
    arguments = {"dtype": loading.parse_dtype(checkpoint.dtype), **checkpoint.model_kwargs}
    with loading.only_weights(checkpoint.name, arguments):
        model, report = marked.from_pretrained(checkpoint.name, output_loading_info=True, **arguments)
    if missing := sorted(report["missing_keys"]):
        # Each rank would fill them with other random numbers.
        raise InvalidRequestError(f"{checkpoint.name} has no weights for {', '.join(missing[:3])}.")
    if getattr(model, "peft_config", None):
        raise UnsupportedError(f"{checkpoint.name} holds an adapter, which cannot be split over ranks. Merge it first.")
    model.__class__, model.generation_config = stock, outline.generation_config
    _make_local(model, styles, links)
    _stand_in(model, links)
    return model.to(device), links


def _drop_other_stages(model: Any, links: Links) -> None:
    if links.stages == 1:
        return
    body, count = model.base_model, len(model.base_model.layers)
    start, end = (count * stage // links.stages for stage in (links.stage, links.stage + 1))
    for index, layer in enumerate(body.layers):
        if not start <= index < end:
            body.layers[index] = stages.AbsentLayer(layer, links, model.dtype, index == start - 1, index == end)
    tied = links.is_last and bool(model.all_tied_weights_keys)
    if links.stage and not tied:
        body.embed_tokens = nn.Identity()
    if not links.is_last:
        body.norm, model.lm_head = nn.Identity(), nn.Identity()
        model.all_tied_weights_keys = {}
    private_names.ignore_other_weights(model)


def _mark(module: nn.Module, style: str, mesh: Any) -> None:
    for name, empty in list(module.named_parameters(recurse=False)):
        if style == "experts":
            placement = private_names.halves_sharded(1) if name == "gate_up_proj" else Shard(2)
        elif style in ("inputs", "whole_inputs"):
            if name == "bias":
                continue
            placement = Shard(1)
        else:
            placement = Shard(0)
        setattr(module, name, nn.Parameter(distribute_tensor(empty.data, mesh, [placement], src_data_rank=None)))


def _make_local(model: Any, styles: dict[str, str], links: Links) -> None:
    local: dict[nn.Parameter, nn.Parameter] = {}  # so that tied weights stay tied
    for name, module in list(model.named_modules()):
        style = styles.get(name) if next(module.parameters(), None) is not None else None
        # A whole layer's result would be summed once for each rank, in both of the probe's runs.
        if style is not None and not any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise UnsupportedError(f"transformers replaced {name} as it loaded it, so it cannot be split over ranks.")
        width = (
            module.weight.shape[style == "whole_inputs"] if style in ("whole_inputs", "gathered", "vocabulary") else 0
        )
        for key, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in local:
                part = parameter.to_local() if isinstance(parameter, DTensor) else parameter
                # A slice of a mapped file is still a view of all of it.
                whole = part.is_contiguous() and part.untyped_storage().nbytes() == part.nbytes
                local[parameter] = nn.Parameter(
                    part.data if whole else part.data.clone(memory_format=torch.contiguous_format), False
                )
            setattr(module, key, local[parameter])
        if style in ("inputs", "whole_inputs") and module.bias is not None and links.shard:
            module.bias = nn.Parameter(torch.zeros_like(module.bias), False)
        if style == "vocabulary":
            module.padding_idx = None
        if style in _WRAPPERS:
            model.set_submodule(name, _WRAPPERS[style](module, links, width))


def _stand_in(model: Any, links: Links) -> None:
    if links.stages > 1:
        config = model.config
        model.lm_head = stages.StageHead(model.lm_head if links.is_last else None, links, config.vocab_size)
        if links.stage:
            model.base_model.embed_tokens = stages.AbsentEmbedding(config.hidden_size, model.dtype)
