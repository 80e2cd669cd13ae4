"""Finding a full page by what it holds."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict

from pagedllm.columns import PLAIN, Columns


def extend_keys(keys: list[bytes], tokens: array[int], columns: Columns, salt: bytes, page_size: int) -> None:
    """Give `keys` one for each full page. A key covers the salt, and the tokens and columns up to its end."""
    for start in range(len(keys) * page_size, len(tokens) - page_size + 1, page_size):
        before = keys[-1] if keys else hashlib.sha256(salt).digest()
        others = b"" if columns is PLAIN else columns.key_of(start, start + page_size)
        keys.append(hashlib.sha256(before + tokens[start : start + page_size].tobytes() + others).digest())


class PrefixCache:
    """The keys of full pages, and the order in which those that nobody holds are given up."""

    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def add(self, key: bytes, page: int) -> int | None:
        """Returns the idle page that it replaces, if any. That would have been evicted sooner."""
        old = self._pages.setdefault(key, page)
        if old == page:
            self._keys[page] = key
        elif old in self.idle:
            del self.idle[old], self._keys[old]
            self._pages[key], self._keys[page] = page, key
            return old
        return None

    def evict(self) -> tuple[bytes, int]:
        page, _ = self.idle.popitem(last=False)
        del self._pages[key := self._keys.pop(page)]
        return key, page
