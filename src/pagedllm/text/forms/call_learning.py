"""Reading the delimiters of a call off what a template writes for made-up ones."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pagedllm.text.forms.calls import Bracketed, Call, CallForm, Named, Objects, Tagged
from pagedllm.text.forms.markers import CALL_ID, NAME, OTHER_ID, OTHER_NAME, shared_start
from pagedllm.text.forms.signatures import Signatures
from pagedllm.text.forms.turn import Turn, Write
from pagedllm.text.forms.values import JSON

_STRINGS, _NUMBERS = {"key_a": "VALUE_A", "key_b": "VALUE_B"}, {"key_a": 4711, "key_b": 4712}
# A form counts as learned only if these come back as they went in.
_TRIALS: list[Call] = [
    ("find", {"city": "Zürich, 東京", "days": 3, "inner": {"list": [1.5, "x y", True, None]}, "exact": False}),
    ("clock", {}),
]


def as_message(calls: Sequence[Call], as_text: bool = False) -> dict[str, Any]:
    written = [
        {
            "id": number,
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(given, ensure_ascii=False) if as_text else given},
        }
        for number, (name, given) in zip((CALL_ID, OTHER_ID), calls, strict=False)
    ]
    return {"content": "", "tool_calls": written}


def writes_calls(write: Write) -> bool:
    return any("VALUE_A" in write(as_message([(NAME, _STRINGS)], as_text)) for as_text in (False, True))


def learn_calls(write: Write, turn: Turn) -> CallForm | None:
    """`None` if the template writes no calls, or none that can be read back."""
    for as_text in (False, True):

        def written(*calls: Call, as_text: bool = as_text) -> str:
            return turn.without_preamble(write(as_message(calls, as_text)))

        try:
            form = _read_off(written, turn, as_text)
        except (IndexError, ValueError):
            continue
        trials = [_TRIALS[:1], _TRIALS[1:], *[_TRIALS] * (form.between is not None)]
        if all(form.read(written(*calls), Signatures())[0] == calls for calls in trials):
            return form
    return None


def _read_off(written: Callable[..., str], turn: Turn, as_text: bool) -> CallForm:
    one, two = written((NAME, _STRINGS)), written((NAME, _STRINGS), (OTHER_NAME, _STRINGS))

    def frame(start: int, end: int) -> Mapping[str, Any]:
        """Around the body at `one[start:end]`. The next is the same, but for the name and id."""
        second = two[end:].replace(OTHER_NAME, NAME).replace(OTHER_ID, CALL_ID)
        between, found, _ = second.partition(one[start:end])
        several = found and OTHER_NAME in two and two.startswith(one[:end])
        tail = one[end:]
        for marker in reversed(turn.ends):  # of the turn, which the end token writes
            tail = tail.rstrip().removesuffix(marker) if tail.rstrip().endswith(marker) else tail
        return {"head": one[:start], "between": between if several else None, "tail": tail, "as_text": as_text}

    for brace in re.finditer(r"\{", one):
        try:
            value, end = JSON.raw_decode(one, brace.start())
        except ValueError:
            continue
        if value == _STRINGS and NAME in one[: brace.start()]:
            return Named(**frame(brace.start(), end))
        function = value.get("function", value)
        if NAME in function.values():
            key = next((key for key, given in function.items() if given in (_STRINGS, json.dumps(_STRINGS))), "")
            return Objects(**frame(brace.start(), end), key=key)

    _, assigns, after, last = _around(one, _STRINGS)
    _, assigns_number, after_number, last_number = _around(written((NAME, _NUMBERS)), _NUMBERS)
    start, end = one.index("key_a"), len(one) - len(last)
    if quote := after.removesuffix(after_number):
        escapes = "A\\\\B" in written((NAME, {"key_a": "A\\B"}))
        around = frame(start, end + len(quote) + 1)
        return Bracketed(
            **around,
            assigns=assigns_number,
            separator=after_number,
            closing=last_number[0],
            quote=quote,
            escapes=escapes,
        )
    closes = shared_start(after, last).rstrip()
    before_key = after[len(closes) :]
    start -= len(before_key if one[:start].endswith(before_key) else before_key.lstrip())
    return Tagged(
        **frame(start, end + len(closes)),
        before_key=before_key,
        before_string=assigns,
        before_other=assigns_number,
        after_value=closes,
    )


def _around(text: str, arguments: Mapping[str, Any]) -> tuple[str, str, str, str]:
    """What comes before the first key, after it, after its value, and after the last value."""
    head, assigns, after, _, last = re.split("|".join(f"{key}|{value}" for key, value in arguments.items()), text)
    return head, assigns, after, last
