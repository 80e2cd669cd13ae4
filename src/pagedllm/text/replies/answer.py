"""The text of one answer, from its tokens."""

from collections.abc import Callable, Sequence

from pagedllm.outputs import CompletionOutput
from pagedllm.text.replies.detokenizer import Detokenizer
from pagedllm.text.replies.reply import Reader
from pagedllm.text.replies.template_reply import TemplateReader

NewReader = Callable[[], Reader | TemplateReader]


class AnswerText:
    def __init__(self, detokenizer: Detokenizer, new_reader: NewReader | None, hides_calls: bool) -> None:
        """Without a reader, all that the model writes is content. If it `hides_calls`, the text is only that."""
        self._detokenizer, self._hides_calls = detokenizer, hides_calls
        self._reader = None if new_reader is None else new_reader()

    def fill(self, output: CompletionOutput, tokens: Sequence[int]) -> None:
        """Give `output` what these new tokens add."""
        detokenizer, reader, reason = self._detokenizer, self._reader, output.finish_reason
        for token in tokens:
            detokenizer.add(token)
        if reason is not None:
            detokenizer.finish()
        text = detokenizer.take()
        output.text, output.content, output.stop_reason = text, text, detokenizer.stop_string
        if reader is None:
            return
        cut_off = reason == "length" or detokenizer.stop_string is not None
        parts = reader.read(text) if reason is None else reader.finish(text, cut_off)
        output.content, output.reasoning = parts.content, parts.reasoning
        output.tool_calls, output.invalid_tool_calls = parts.calls, parts.invalid
        if self._hides_calls:
            output.text = parts.content
        if parts.calls and reason == "stop":
            output.finish_reason = "tool_calls"
