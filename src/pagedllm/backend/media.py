"""A multimodal model's call, turned into one on text with columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from pagedllm.backend import arguments
from pagedllm.backend.lockstep import LockstepCache
from pagedllm.columns import PLAIN, Columns
from pagedllm.engine.engine import Engine
from pagedllm.models.media.differences import flat_positions, is_same
from pagedllm.models.media.reader import TEXT_INPUTS, Reader, refuse
from pagedllm.models.modes import without_gradients
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.private_names import CACHE_ARGUMENT, updates_its_inputs
from pagedllm.models.watching.user_code import from_library
from pagedllm.runner.capture_lock import without_recording

_MARKS = "token_type_ids"  # a processor marks each token's kind, in arguments whose names end so
_OWN_STEPS = "its prepare_inputs_for_generation does more than add one token at the next position"


class Reading(NamedTuple):
    positions: Tensor | None  # `[batch, tokens]`, from which the answer counts on
    columns: list[Columns] | None  # for each row; `None` for plain text


@without_gradients
def read(model: Any, engine: Engine, ids: Tensor, inputs: dict[str, Any], new: int, salt: bytes) -> Reading | None:
    """`inputs` are the other arguments that `generate` has prepared, and the last `new` tokens are not in their cache.

    `None` if it is text, but only the model's own `prepare_inputs_for_generation` can say how it goes on.
    """
    media = arguments.other_inputs(inputs)
    if media and all(name.endswith(_MARKS) and not inputs[name].any() for name in media):
        marks = tuple(media)
        media = [] if engine.kept(f"{marks}", lambda: _mark_text(model, engine, marks)) else media
    if media and inputs.get("inputs_embeds") is not None:
        raise arguments.refuse(f"inputs_embeds with {media[0]}", "the model merges them itself. Give input_ids")
    if media and updates_its_inputs(model):
        raise refuse("it updates its inputs in its own way after each token")
    cache = inputs.get(CACHE_ARGUMENT)
    if cache is None:
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    elif media and not isinstance(cache, DynamicCache):
        raise arguments.refuse(f"a {type(cache).__name__} with {media[0]}", "use a DynamicCache")
    if (first := _first_pass(model, engine, ids, inputs | {CACHE_ARGUMENT: cache, "use_cache": True}, new)) is None:
        if media:
            raise refuse(_OWN_STEPS)
        return None
    flat = positions = first.get("position_ids")
    if positions is not None and positions.ndim == 3:
        flat, says_all = flat_positions(positions)
        if not (media or says_all.all()):
            raise arguments.refuse("position_ids", "their planes differ, but there is no image")
    if not media:
        return Reading(flat, None)
    reader = _reader(model, engine)
    return Reading(flat, without_recording(lambda: reader.columns(first, salt)))


def of_prompt(model: Any, engine: Engine, inputs: Mapping[str, Any], salt: bytes) -> tuple[list[int], Columns]:
    """The tokens and columns of a processor's output for one prompt, which is on the model's device."""
    given = dict(inputs)
    given["position_ids"] = _reader(model, engine).positions(given)
    ids = given.pop("input_ids")
    if (reading := read(model, engine, ids, given, ids.shape[1], salt)) is None:
        raise refuse(_OWN_STEPS)
    columns = PLAIN if reading.columns is None else reading.columns[0]
    if reading.positions is not None:
        columns = columns.at(reading.positions[0].cpu().numpy())
    return ids[0].where(ids[0] < engine.limits.vocab_size, 0).tolist(), columns


def ends_marked(inputs: Mapping[str, Any]) -> bool:
    """Whether the processor has marked some row's last token as other than text."""
    return any(name.endswith(_MARKS) and isinstance(x, Tensor) and x[:, -1].any() for name, x in inputs.items())


def _reader(model: Any, engine: Engine) -> Reader:
    if not isinstance(paged := engine.model, PagedModel):
        raise refuse("it is split over worker processes")
    remembers = engine.shares_pages and engine.options.enable_prefix_caching
    return engine.kept("media", lambda: Reader(model, paged, remembers))


def _mark_text(model: Any, engine: Engine, marks: tuple[str, ...]) -> bool:
    """Whether marks of zero change nothing. In PaliGemma they make the prompt see itself."""
    ids = torch.arange(3, 7, device=engine.model.device)[None]
    inputs = {"input_ids": ids, "position_ids": ids - 3, "use_cache": False} | dict.fromkeys(marks, 0 * ids)
    return _reader(model, engine).columns(inputs, b"") == [PLAIN]


def _first_pass(model: Any, engine: Engine, ids: Tensor, inputs: dict[str, Any], new: int) -> dict[str, Any] | None:
    """Its arguments, if each later pass would have just one more token, at the next position."""
    prepare = model.prepare_inputs_for_generation
    if not from_library(prepare):
        return None
    first = dict(prepare(ids, next_sequence_length=new, is_first_iteration=True, **inputs))
    first.pop("output_hidden_states", None)
    if getattr(prepare, "__func__", None) is GenerationMixin.prepare_inputs_for_generation:
        return first
    token, later = ids.new_ones(len(ids), 1), dict(inputs)
    later[CACHE_ARGUMENT] = LockstepCache(engine, int(inputs[CACHE_ARGUMENT].get_seq_length()) + new)
    if (mask := inputs.get("attention_mask")) is not None:
        later["attention_mask"] = torch.cat((mask, token.to(mask)), -1)
    if (positions := inputs.get("position_ids")) is not None:
        later["position_ids"] = torch.cat((positions, positions[..., -1:] + 1), -1)
    second = prepare(torch.cat((ids, token), -1), next_sequence_length=1, **later)
    before = first.get("position_ids")
    same = [
        (first.get("attention_mask"), mask),
        (first.get("input_ids"), None if inputs.get("inputs_embeds") is not None else ids[:, -new:]),
        (second.get("input_ids"), token),
        (second.get("attention_mask"), later.get("attention_mask")),
        (second.get("position_ids"), None if before is None else before[..., -1:] + 1),
    ]
    pixels = any(
        isinstance(x, Tensor) and x.is_floating_point() for name, x in second.items() if name not in TEXT_INPUTS
    )
    return first if not pixels and all(is_same(*pair) for pair in same) else None
