"""What a reader finds in a reply."""

import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pagedllm.outputs import InvalidToolCall, ToolCall
from pagedllm.text.forms.calls import Call


@dataclass
class Parts:
    """What is new. Calls come only at the end."""

    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    invalid: list[InvalidToolCall] = field(default_factory=list)

    def add_calls(self, calls: Iterable[Call]) -> None:
        self.calls += [ToolCall(_new_id(), name, arguments) for name, arguments in calls]

    def add_invalid(self, text: str, error: str, names: Sequence[str]) -> None:
        named = [
            (found.start(), name) for name in names if (found := re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))
        ]
        self.invalid.append(InvalidToolCall(_new_id(), min(named)[1] if named else None, text.strip(), error))


def _new_id() -> str:
    return uuid.uuid4().hex[:9]  # Mistral insists on nine
