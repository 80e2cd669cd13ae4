"""An OpenAI endpoint over `LLM`. It needs the `server` extra."""

from pagedllm.server.listening import background
from pagedllm.server.routes import app

__all__ = ["app", "background"]
