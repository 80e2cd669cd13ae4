"""What a client may tell the chat template: values for its own variables, and never a template."""

import functools
import inspect
import re
from typing import Any

from jinja2 import Environment, meta

from pagedllm.server.errors import bad
from pagedllm.server.fields import Fields, shown
from pagedllm.text.chat.templates import Template
from pagedllm.text.forms.form import form_of

_SWITCHES = ("add_generation_prompt", "continue_final_message")
_RENDERERS_OWN = ("self", "messages", "conversations", "raise_exception", "strftime_now")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_LONGEST = 1000
_GENERATION = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # a tag of transformers' own


def read(body: Fields, tokenizer: Any) -> tuple[dict[str, Any], bool | None]:
    """The template's arguments, and `enable_thinking`."""
    given = body.take("chat_template_kwargs", dict, default={})
    switches = Fields(given, "chat_template_kwargs")
    arguments = {name: value for name, value in given.items() if value is not None}
    for name in (*_SWITCHES, "enable_thinking"):
        values = {body.take(name, bool), switches.take(name, bool)} - {None}
        if len(values) > 1:
            raise bad(name, "has another value in chat_template_kwargs. Give one.")
        arguments |= dict.fromkeys([name] * len(values), True in values)
    thinking = arguments.pop("enable_thinking", None)
    for name in sorted(arguments.keys() - _SWITCHES):
        _check(tokenizer, name, arguments[name])
    if (effort := body.take("reasoning_effort", str)) is None:
        return arguments, thinking

    if effort not in _EFFORTS:
        raise bad("reasoning_effort", f"must be one of {', '.join(_EFFORTS)}, but is {shown(effort)}.")
    if thinking not in (None, effort != "none") or arguments.get("reasoning_effort", effort) != effort:
        raise bad("reasoning_effort", "contradicts enable_thinking or chat_template_kwargs. Give one.")
    form = form_of(tokenizer)
    if effort == "none":
        if form.switch is None and form.always_thinks:
            raise bad("reasoning_effort", "is 'none', but this model's chat template cannot turn reasoning off.")
        return arguments, False
    if _reads(tokenizer, "reasoning_effort"):
        return arguments | {"reasoning_effort": effort}, thinking
    if form.switch is None and not form.turn.opens:
        raise bad("reasoning_effort", "is given, but this model's chat template knows no reasoning. Remove it.")
    return arguments, True


def _check(tokenizer: Any, name: str, value: Any) -> None:
    path = f"chat_template_kwargs.{name[:_LONGEST]}"
    of_transformers = inspect.signature(tokenizer.apply_chat_template).parameters
    if name in (*of_transformers, *_RENDERERS_OWN, *tokenizer.special_tokens_map) or not _reads(tokenizer, name):
        raise bad(path, "is not a variable of this model's chat template that a client may set.")
    if isinstance(value, dict | list) or len(str(value)) > _LONGEST:
        raise bad(path, f"must be a boolean, a number, or a string of at most {_LONGEST:,} characters.")


def _reads(tokenizer: Any, name: str) -> bool:
    return name in _variables(Template(tokenizer, {}).source)


@functools.lru_cache(maxsize=8)
def _variables(source: str) -> set[str]:
    """Those that the template expects to be given. It is parsed, and not run."""
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    return meta.find_undeclared_variables(environment.parse(_GENERATION.sub("", source)))
