"""How a template lays out an assistant's turn: where reasoning and the answer begin and end."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pagedllm.text.forms.markers import CONTENT, MARKER, NAME, REASONING, pieces, shared_start

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)

# What the template writes after the question, for this reply. For `None`, it is the generation prompt.
Write = Callable[[Mapping[str, Any] | None], str]


@dataclass(frozen=True)
class Turn:
    header: str = ""  # all that comes before any reply
    opens: str = ""  # reasoning; empty if the model has none
    closes: str = ""
    resumes: str = ""  # what follows `closes`, before an answer or a call
    answers: str = ""  # what comes before an answer, and not before a call
    ends: tuple[str, ...] = ()  # the markers that follow an answer
    keys: tuple[str, ...] = ()  # under which the template takes a message's reasoning
    cue: str = ""  # what only a generation prompt has after `header`, and is no part of the reply

    @property
    def fillers(self) -> list[str]:
        """What may stand between the parts of a reply, and means nothing."""
        return [text.strip() for text in (self.resumes, self.answers, self.closes, *self.ends) if text.strip()]

    @property
    def channel(self) -> tuple[str, str, str] | None:
        """Where each part of a reply has a header: its first marker, its word for reasoning, and its last marker."""
        thinks, answers = pieces(self.opens), pieces(self.answers)
        return (
            (thinks[0], thinks[1], thinks[2])
            if len(thinks) == len(answers) == 3 and thinks[::2] == answers[::2]
            else None
        )

    def begun(self, prompt: str) -> str:
        """The start of the reply that `prompt` already holds."""
        header = self.header.strip()
        if header and header in prompt:
            return prompt.rpartition(header)[2].lstrip().removeprefix(self.cue).lstrip()
        return self.opens if self.opens and prompt.rstrip().endswith(self.opens) else ""

    def awaits_reply(self, prompt: str, is_chat: bool) -> bool:
        """Whether `prompt` ends where a turn of the model's begins."""
        header = self.header.strip()
        return (
            not self.begun(prompt)
            if is_chat
            else bool(header) and prompt.rstrip().removesuffix(self.cue).rstrip().endswith(header)
        )

    def without_preamble(self, written: str) -> str:
        """`written` is a whole turn with no reasoning and no answer."""
        rest = written.removeprefix(self.header)
        while found := next(
            (each for each in (self.opens, *self.fillers) if each and rest.lstrip().startswith(each)), ""
        ):
            rest = rest.lstrip().removeprefix(found)
        return rest


def learn_turn(write: Write, call: Mapping[str, Any], known: tuple[str, str] | None, markers: Iterable[str]) -> Turn:
    """`known` markers of reasoning are the tokenizer's word. `markers` are all that it and the template have."""
    turn = _learn_markers(write, call, known, markers)
    cue = write(None).removeprefix(turn.header)
    for marker in filter(None, (turn.opens, turn.closes, turn.answers.strip())):
        cue = cue.partition(marker)[0]
    return replace(turn, cue=cue.strip())


def _learn_markers(
    write: Write, call: Mapping[str, Any], known: tuple[str, str] | None, markers: Iterable[str]
) -> Turn:
    prompt, plain = write(None), write({"content": CONTENT})
    plain = plain if CONTENT in plain else ""
    before, _, after = plain.partition(CONTENT)
    ends = tuple(MARKER.findall(after.removesuffix(prompt) if after != prompt else after))
    # Some templates show reasoning only beside a call.
    for reply in ({"content": CONTENT}, {"content": "", "tool_calls": [call]}):
        written = {key: write({**reply, key: REASONING}) for key in REASONING_KEYS}
        if keys := tuple(key for key, text in written.items() if REASONING in text):
            start, _, rest = written[keys[0]].partition(REASONING)
            if (close := MARKER.search(gap := re.split(f"{CONTENT}|{NAME}", rest)[0])) is None:
                break
            twin = close[0].replace("/", "", 1)
            header = (
                start.rpartition(twin)[0] if twin != close[0] and twin in start else shared_start(prompt, before, start)
            )
            answers = "" if close[0] in before[len(header) :] else before[len(header) :]
            resumes = gap[close.end() :].removesuffix(answers) if reply["content"] else ""
            return Turn(header, start[len(header) :].strip(), close[0], resumes, answers, ends, keys)
    opens, closes = known or _pair(write, {*markers, opened(prompt).replace("<", "</", 1)} - {""})
    header = shared_start(prompt, before) if plain else prompt
    for marker in filter(None, (opens, closes)):
        header = header.partition(marker)[0]
    # The generation prompt may hold an empty thought, which shows all of its opening.
    empty = opens and re.search(f"({re.escape(opens)}.*?){re.escape(closes)}", prompt, re.DOTALL)
    answers = "" if closes and closes in before[len(header) :] else before[len(header) :]
    return Turn(header, empty[1].strip() if empty else opens, closes, "", answers if pieces(answers) else "", ends)


def opened(prompt: str) -> str:
    """The marker of thought that it ends in, if that does not close one."""
    last = "".join(pieces(prompt[-50:])[-1:])
    return last if MARKER.fullmatch(last) and _THOUGHT.search(last) and "/" not in last else ""


def _pair(write: Write, markers: set[str]) -> tuple[str, str]:
    """Two markers of one name that speak of thought, or whose contents the template takes out of an answer."""
    for opens in sorted(markers):
        twins = (f"{opens[0]}/{opens[1:]}", f"<{opens[2:-1]}|>" if opens.startswith("<|") else "")
        for closes in markers.intersection(twins) - {opens}:
            if _THOUGHT.search(opens):
                return opens, closes
            if closes == twins[1]:
                written = write({"content": f"{opens}{REASONING}{closes}{CONTENT}"})
                if CONTENT in written and REASONING not in written:
                    return opens, closes
    return "", ""
