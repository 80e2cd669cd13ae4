"""Cache keys that hold all that decides an answer.

LangChain's own leave out the weights and, for a `BaseLLM`, the call's settings and the prompt's roles.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from langchain_core.caches import RETURN_VAL_TYPE, BaseCache
from pydantic import SecretStr

from langchain_pagedllm.messages import Turns
from pagedllm import LoRARequest
from pagedllm.frameworks import LazyModel


class KeyedCache(BaseCache):
    """The user's cache, for the length of one call or batch: the weights may change before the next."""

    def __init__(
        self, cache: BaseCache, model: LazyModel, settings: Mapping[str, Any], lora: LoRARequest | None
    ) -> None:
        self._cache = cache
        self._model = model
        self._lora = lora
        self._settings = json.dumps(sorted(settings.items()), default=_plain)
        self._identity = ""

    def identify(self) -> None:
        self._identity = self._model.identity(self._lora)

    async def aidentify(self) -> None:
        self._identity = await self._model.aidentity(self._lora)

    def lookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        return self._cache.lookup(*self._key(prompt, llm_string))

    def update(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        self._cache.update(*self._key(prompt, llm_string), return_val)

    def clear(self, **kwargs: Any) -> None:
        self._cache.clear(**kwargs)

    async def alookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        return await self._cache.alookup(*self._key(prompt, llm_string))

    async def aupdate(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        await self._cache.aupdate(*self._key(prompt, llm_string), return_val)

    def _key(self, prompt: str, llm_string: str) -> tuple[str, str]:
        kind, text = ("turns", json.dumps(prompt.messages)) if isinstance(prompt, Turns) else ("text", prompt)
        return text, f"{llm_string} {self._settings} {self._identity} {kind}"


def _plain(value: Any) -> Any:
    if isinstance(value, SecretStr):
        return hashlib.sha256(value.get_secret_value().encode(errors="surrogatepass")).hexdigest()
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()  # two classes may have one name
    return vars(value) if is_dataclass(value) and not isinstance(value, type) else repr(value)
