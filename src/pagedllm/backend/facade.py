"""Letting stock `generate` prepare a call, and taking over where it would start to decode.

A facade is a shallow copy of the model for one call. Its class overrides private methods of
`GenerationMixin`, and this is the only module that names them.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from pagedllm.backend import arguments, free_running
from pagedllm.engine import registry
from pagedllm.engine.engine import Engine


def generate_paged(stock: Callable[..., Any], model: Any, given: dict[str, Any]) -> Any:
    """Run `stock(model, **given)` on the engine. A refusal comes before any work, so stock can still run it."""
    arguments.check_parameters(given)
    engine = registry.attachment(model).engine(model)
    if (
        getattr(model.prepare_inputs_for_generation, "__func__", None)
        is not GenerationMixin.prepare_inputs_for_generation
    ):
        raise arguments.refuse("a model with its own prepare_inputs_for_generation")
    facade: Any = object.__new__(_facade_class(model.__class__))
    vars(facade).update(vars(model), _engine=engine)
    return stock(facade, **given)


@functools.cache
def _facade_class(base: type) -> type:
    class Facade(base):
        _engine: Engine

        def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
            config, model_inputs = super()._prepare_generation_config(*args, **kwargs)
            arguments.check_config(config)
            return config, model_inputs

        def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
            super()._validate_model_kwargs(model_kwargs)  # first, so that a typo gets stock's error
            arguments.check_model_inputs(model_kwargs)

        def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> None:
            pass

        def _sample(
            self,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            synced_gpus: bool = False,
            **model_kwargs: Any,
        ) -> Tensor:
            if synced_gpus:
                raise arguments.refuse("synced_gpus")
            rules = free_running.translate(
                logits_processor, stopping_criteria, generation_config.do_sample, input_ids.shape[1]
            )
            mask, pad = model_kwargs.get("attention_mask"), generation_config._pad_token_tensor
            return free_running.generate(self._engine, input_ids, mask, rules, pad)

    Facade.__name__, Facade.__qualname__ = (base.__name__, base.__qualname__)  # stock goes by the name in places
    return Facade
