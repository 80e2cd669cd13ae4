"""Which keys a request's pages have."""

from pagedllm.engine.pages.capacity import Capacity
from pagedllm.engine.pages.prefix_cache import extend_keys
from pagedllm.engine.requests.request import Request


class PageKeys:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self._page_size, self._rope, self._prefix_caching = capacity.page_size, capacity.paging.rope, prefix_caching

    def of(self, request: Request) -> list[bytes]:
        """One for each full page of its tokens, or none if it shares no page."""
        source = request.spec.source
        if self._prefix_caching and source.carried is None:
            salt = b"" if request.page_keys else repr((self.stretch(request), source.adapter.key, source.salt)).encode()
            extend_keys(request.page_keys, request.tokens, source.columns, salt, self._page_size)
        return request.page_keys

    def stretch(self, request: Request) -> int:
        """It says which frequencies its prompt has."""
        return 0 if self._rope is None else int(self._rope.stretch(request.first_pass))
