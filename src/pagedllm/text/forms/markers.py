"""Finding the markers, such as `<think>` or `[ARGS]`, in what a template writes."""

import os
import re

MARKER = re.compile(r"</?[^<>\n]+>|\[/?[A-Z_]+\]")
# Stand-ins that a probe puts in a message, and then looks for in the template's output.
QUESTION, REASONING, CONTENT = "QUESTION", "REASONING", "CONTENT"
NAME, OTHER_NAME, CALL_ID, OTHER_ID = "some_tool", "other_tool", "abcdefghi", "jklmnopqr"
_ANY_NAME = r"[\w.:/-]+"


def shared_start(*texts: str) -> str:
    """Their common start, less a marker that it would cut in two."""
    return re.sub(r"[<\[][^<>\[\]]*$", "", os.path.commonprefix(texts))  # noqa: RUF071 - they are no paths


def pieces(text: str) -> list[str]:
    """Its markers, and what lies between them, without the whitespace around each."""
    return [piece.strip() for piece in re.split(f"({MARKER.pattern})", text) if piece.strip()]


def pattern(text: str) -> str:
    """A regular expression for `text` with any whitespace, any id, and any name. The first name is its group."""
    wild = {NAME: f"({_ANY_NAME})", CALL_ID: r"\w*"}
    found = []
    for word in re.findall(rf"{NAME}|{CALL_ID}|\w+|\S", text):
        found.append(wild.get(word) or re.escape(word))
        wild[NAME] = _ANY_NAME if word == NAME else wild[NAME]
    return "".join(rf"\s*{each}" for each in found)


def search_pattern(text: str) -> str:
    """`pattern` with no whitespace before it, which a search would scan again from each space."""
    return pattern(text).removeprefix(r"\s*")


def any_of(text: str) -> str:
    """A regular expression for some of the pieces of `text`, in their order."""
    return "".join(f"(?:{pattern(piece)})?" for piece in pieces(text))
