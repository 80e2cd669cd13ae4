"""The grammar of an answer that has to call a tool, in the form that the model was trained on."""

import json
from typing import Any

from pagedllm.text.grammar import literal, schema_text
from pagedllm.text.tools import Offer


def call_grammar(tokenizer: Any, offer: Offer, written_call: str | None) -> str:
    """`written_call` is the chat template's own call, or `None` where the prompt asks for Hermes' form.

    A model whose form is not JSON is held to a bare JSON call, since a schema can only be enforced in JSON.
    """
    written = '<tool_call>"name"' if written_call is None else written_call
    # A model that was not trained on tools repeats its call until max_tokens.
    several = written_call is not None if offer.several is None else offer.several
    added = tokenizer.get_added_vocab()

    def marker(text: str) -> str:
        return f"<[{added[text]}]>" if text in added else literal(text)

    def repeated(call: str, gap: str) -> str:
        return f"{call} ({gap} {call})*" if several else call

    def body(name: str, arguments: str) -> str:
        if "[ARGS]" in written:
            return f"{literal(name)} {marker('[ARGS]')} {arguments}"
        key = "parameters" if '"parameters"' in written else "arguments"
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
        return f'{literal(head)} {arguments} "}}"'

    if "[ARGS]" in written:
        start = repeated(f"{marker('[TOOL_CALLS]')} call", "")
    elif "[TOOL_CALLS]" in written:
        start = f'{marker("[TOOL_CALLS]")} " "? "[" {repeated("call", literal(", "))} "]"'
    elif "<tool_call>" in written and '"name"' in written:
        start = repeated(f'{marker("<tool_call>")} "\\n" call "\\n" {marker("</tool_call>")}', '"\\n"')
    else:
        start = "call"
    calls = " | ".join(body(function["name"], f"arguments{n}") for n, function in enumerate(offer.forced))
    schemas = [{"type": "object", **(function.get("parameters") or {"properties": {}})} for function in offer.forced]
    rules = [f"arguments{n}: %json {schema_text(schema)}" for n, schema in enumerate(schemas)]
    return "\n".join([f"start: {start}", f"call: {calls}", *rules])
