"""What each of a request's columns means to the model. This is the one file that a new per-token input touches.

A pass calls the model as it would for text. A column then takes the place of an argument, either of the model or,
if its name begins with `DECODER`, of the language model inside it.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.columns import Columns
from pagedllm.models.layers import attention
from pagedllm.models.layers.attention import Extras, PackedRow

EMBEDDINGS = "inputs_embeds"
PLANES = "position_ids"  # `[tokens, planes]`, where an image's tokens have a time, a row and a column
DECODER = "decoder."
# An argument that is a list of tensors, each with a row for the tokens that another argument picks, is named for both.
PICKED_BY = " picked by "
_ONLY_THE_INPUT = {EMBEDDINGS, DECODER + EMBEDDINGS}


def of_embeddings(embeddings: Tensor, start: int) -> Columns:
    """`[tokens, width]`, for the tokens from `start` on."""
    inputs = {EMBEDDINGS: embeddings.detach().to("cpu", copy=True)}
    return Columns(inputs, start, start + len(embeddings), stamps(inputs, range(len(embeddings)), start))


def stamps(inputs: Mapping[str, Tensor], rows: Iterable[int], start: int) -> dict[int, bytes]:
    """A digest of each of those rows of the columns, by its token's place."""
    form = repr([(name, column.dtype) for name, column in inputs.items()]).encode()
    raw = [column.reshape(len(column), -1).contiguous().view(torch.uint8).numpy() for column in inputs.values()]
    return {start + row: hashlib.sha256(b"".join([form, *(column[row] for column in raw)])).digest() for row in rows}


def model_arguments(row: PackedRow) -> dict[str, Any]:
    arguments: dict[str, Any] = {"input_ids": row.tokens[None], "position_ids": row.positions[None]}
    if (extras := row.extras) is None:
        return arguments
    if EMBEDDINGS in extras.inputs:
        del arguments["input_ids"]
        arguments[EMBEDDINGS] = extras.inputs[EMBEDDINGS][None]
    if PLANES in extras.inputs:
        arguments[PLANES] = extras.inputs[PLANES].T[:, None]
    return arguments | ({"output_hidden_states": extras.hidden} if extras.hidden else {})


def can_fuse(extras: Extras | None) -> bool:
    """Programs were traced on text. Any argument but the embeddings may lead a layer down another path."""
    return extras is None or not (extras.spans or extras.hidden or extras.inputs.keys() - _ONLY_THE_INPUT)


def install(shadow: Any) -> None:
    if is_multimodal(shadow):
        shadow.get_decoder().register_forward_pre_hook(_give_to_decoder, with_kwargs=True)


def is_multimodal(model: Any) -> bool:
    return model.config.get_text_config(decoder=True) is not model.config


def _give_to_decoder(module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if (extras := attention.current_step().row.extras) is None:
        return None
    given = {name.removeprefix(DECODER): x for name, x in extras.inputs.items() if name.startswith(DECODER)}
    for key, column in given.items():
        name, _, picker = key.partition(PICKED_BY)
        named[name] = list(column[given[picker]].unbind(1)) if picker else column[None]
    if EMBEDDINGS in given and "input_ids" in named:
        named["input_ids"] = None
    return arguments, named
