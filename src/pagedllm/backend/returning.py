"""What a call returns besides tokens: hidden states, and a cache."""

from typing import Any

from transformers import DynamicCache

from pagedllm.backend import arguments, carried
from pagedllm.backend.completion import Gathered
from pagedllm.backend.history import History
from pagedllm.backend.returned_cache import ReturnedCache
from pagedllm.backend.session import Session
from pagedllm.engine.requests.spec import Wants
from pagedllm.errors import LimitError

# A returned cache that would take more than this share of what the pool may take is computed only if it is read.
_RETURNED_SHARE = 0.25


def wants_of(session: Session, prompt: History, max_tokens: int) -> Wants:
    config, limits, rope = session.config, session.engine.limits, session.engine.model.paging.rope
    hidden = (config.return_dict_in_generate and config.output_hidden_states) or False
    if hidden and not config.use_cache:
        raise arguments.refuse("output_hidden_states with use_cache=False", "stock would repeat them at each step")
    longest = int(prompt.mask.sum(1).max()) + max_tokens - 1
    if (hidden or session.cache is not None) and rope and rope.restarts and rope.stretch(longest + 1):
        name = "output_hidden_states" if hidden else "past_key_values"
        raise arguments.refuse(f"{name} here", "past its RoPE's threshold, this model starts again")
    if session.cache is not None:
        carried.check_fit(
            session.cache, session.paged, session.links() or [], len(prompt.ids), prompt.width + max_tokens - 1
        )
    elif not (config.return_dict_in_generate and config.use_cache):
        return Wants(hidden=hidden)
    elif session.columns is None:
        small = len(prompt.ids) * (prompt.width + max_tokens) <= _RETURNED_SHARE * limits.whole_tokens
        exact = session.engine.options.kv_cache_dtype == "auto"
        return Wants(hidden=hidden, past=small and exact and session.links() is not None)
    elif session.links() is None:
        raise arguments.refuse("a returned cache here", "it cannot be read from the pages. Pass use_cache=False")
    if longest > limits.whole_tokens:
        raise LimitError(
            f"A row may reach {longest:,} tokens, but the KV pool holds {limits.whole_tokens:,} for a call that "
            f"takes or returns a cache. Ask for fewer or raise {limits.pool_setting}."
        )
    return Wants(hidden=hidden, past=True)


def final_cache(session: Session, history: History, found: list[Gathered], wants: Wants) -> Any:
    """The user's, brought up to date, or else one of our own."""
    if not wants.past:
        return (
            ReturnedCache(session.model, history, session.engine.model, session.state)
            if session.config.use_cache
            else None
        )
    cache = (
        DynamicCache(config=session.model.config.get_text_config(decoder=True))
        if session.cache is None
        else session.cache
    )
    carried.append(cache, history, [row.past for row in found if row.past], session.paged, session.links() or [])
    return cache
