"""Linear layers and checkpoints, quantised by the real libraries."""

import pytest
import torch
from torch import nn

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"type": "float", "num_bits": 8}
# The settings of the weights, and the format
COMPRESSED = {
    "gptq": (INT4, "pack-quantized"),
    "awq": (INT4 | {"symmetric": False}, "pack-quantized"),
    "packed-int8": ({"num_bits": 8, "strategy": "channel", "symmetric": False}, "pack-quantized"),
    "bytewise-int8": ({"num_bits": 8, "strategy": "group", "group_size": 16, "symmetric": False}, "int-quantized"),
    "fp8": (FP8 | {"strategy": "channel"}, "float-quantized"),
    "fp8-tensor": (FP8 | {"strategy": "tensor"}, "float-quantized"),
    "fp8-block": (FP8 | {"strategy": "block", "block_structure": [16, 32]}, "float-quantized"),
}


def compress(model, weights, form, inputs=None):
    """In place, with scales from each group's range. Returns what writes the checkpoint's config."""
    library = pytest.importorskip("compressed_tensors", exc_type=ImportError)
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": form}
    config = library.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"], format=form)
    library.quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            settings, weight = module.quantization_scheme.weights, module.weight.data
            down, across = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
            groups = weight.view(down, len(weight) // down, across, -1)
            scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), settings)
            module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
            module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))
    compressor = library.ModelCompressor.from_pretrained_model(model, quantization_format=form)
    compressor.compress_model(model)
    return compressor


def with_bitsandbytes(model, kind, nested=False, storage=torch.uint8):
    bnb = pytest.importorskip("bitsandbytes", exc_type=ImportError)
    old = model[0]
    settings = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
    new = bnb.nn.Linear4bit(old.in_features, old.out_features, old.bias is not None, **settings)
    new.load_state_dict(old.state_dict())
    new.support_avx512bf16_for_cpu = False  # or its first pass would repack the weight
    model[0] = new.to("cpu")
    model.is_loaded_in_4bit = True  # PEFT goes by this


def with_torchao(model, config):
    library = pytest.importorskip("torchao.quantization", exc_type=ImportError)
    library.quantize_(model, config(library))


def _intx(ao, **more):
    return ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32), **more)


# Each quantises an `nn.Sequential` of one linear, in place.
QUANTISERS = {
    "nf4": lambda model: with_bitsandbytes(model, "nf4"),
    "nf4-nested": lambda model: with_bitsandbytes(model, "nf4", nested=True),
    "nf4-in-bf16-storage": lambda model: with_bitsandbytes(model, "nf4", storage=torch.bfloat16),
    "fp4": lambda model: with_bitsandbytes(model, "fp4"),
    "torchao-int8": lambda model: with_torchao(model, lambda ao: ao.Int8WeightOnlyConfig()),
    "torchao-int8-groups": lambda model: with_torchao(
        model, lambda ao: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32))
    ),
    "torchao-int4": lambda model: with_torchao(model, _intx),
    "torchao-int4-zeros": lambda model: with_torchao(
        model, lambda ao: _intx(ao, mapping_type=ao.MappingType.ASYMMETRIC)
    ),
    "torchao-fp8": lambda model: with_torchao(model, lambda ao: ao.Float8WeightOnlyConfig()),
} | {name: lambda model, settings=settings: compress(model, *settings) for name, settings in COMPRESSED.items()}


def one_linear(kind=None, columns=144, depth=192):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(depth, columns))
    if kind is not None:
        QUANTISERS[kind](model)
    return model.eval()
