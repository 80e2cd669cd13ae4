"""Choosing between the chat template, the user's own format and raw text."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llama_index.core.base.llms.generic_utils import messages_to_prompt as generic_messages_to_prompt
from llama_index.core.llms import ChatMessage, MessageRole, TextBlock
from llama_index.core.llms.llm import default_completion_to_prompt
from llama_index.core.prompts import ChatPromptTemplate, PromptTemplate

from llama_index.llms.pagedllm.messages import check_blocks, has_images, prefixed, to_dicts, tool_calls
from pagedllm import InvalidRequestError, UnsupportedError
from pagedllm.frameworks import Chat, Text
from pagedllm.frameworks.rendering import in_own_format, is_templated

if TYPE_CHECKING:
    from llama_index.llms.pagedllm.base import PagedLLM

CHAT_ARGUMENTS = ("tools", "tool_choice", "parallel_tool_calls", "enable_thinking", "trust_control_tokens")
_PROBES = (("user",), ("system", "user"), ("system", "user", "assistant", "user"))


class Written(str):
    """A prompt as text that remembers which of its control tokens count, since LlamaIndex passes only text along."""

    prompt: Chat | Text


@dataclass(frozen=True)
class PromptFormat:
    """Makes the engine's prompts as `llm`'s fields ask. They can be assigned to, so one of these lasts one call."""

    llm: "PagedLLM"
    tokenizer: Any
    apply_chat_template: bool
    template_arguments: Mapping[str, Any]
    is_chat_model: bool | None

    @property
    def templates_chats(self) -> bool:
        return self._has_template and not self._has_own_chat_format

    @property
    def takes_messages(self) -> bool:
        """Whether LlamaIndex's prompts should come as messages rather than as text."""
        if self.is_chat_model is not None:
            return self.is_chat_model
        has_format = self._has_template or self._has_own_chat_format
        return has_format and self.llm.template_text and not self._has_own_text_format

    @property
    def key(self) -> object:
        """Equal for formats that write the same; `None` where the user's code has a say, since that may change."""
        llm = self.llm
        if self._has_own_text_format or self._has_own_chat_format or llm.output_parser is not None:
            return None
        template = (self.apply_chat_template, self.tokenizer.chat_template, self.template_arguments)
        return repr((template, self.takes_messages, llm.system_prompt, llm.enable_thinking, llm.trust_control_tokens))

    def text(self, prompt: str, formatted: bool, streams: bool = False) -> Chat | Text:
        if isinstance(prompt, Written):
            return prompt.prompt
        if formatted or not isinstance(prompt, str):  # the engine refuses what is not a string
            return Text(prompt, as_turn=False)
        if self.is_migrated and self._has_own_text_format:
            return self._in_own_format(lambda texts: self._as_huggingface_llm(texts[0], streams), [prompt])
        if self.is_migrated:
            return Text(self._as_huggingface_llm(prompt, streams), as_turn=False)
        if self._has_own_text_format:
            wrap = self.llm.completion_to_prompt or default_completion_to_prompt
            return self._in_own_format(lambda texts: wrap(self.llm._extend_prompt(texts[0])), [prompt])
        if not (self._has_template and self.llm.template_text):
            return Text(self.llm._extend_prompt(prompt), as_turn=False)
        # Anybody can write text that looks templated, so that must not be a way around the system prompt.
        if not self.llm.system_prompt and is_templated(self.tokenizer, prompt, self.template_arguments):
            return Text(prompt, as_turn=False)
        return self.chat([ChatMessage(role=MessageRole.USER, content=prompt)])

    def chat(self, messages: Sequence[ChatMessage], **arguments: Any) -> Chat | Text:
        """`arguments` are those of `CHAT_ARGUMENTS`."""
        check_blocks(messages)
        if not self.is_migrated or arguments.get("tools"):  # HuggingFaceLLM's chat leaves it out, and has no tools
            messages = self.with_system_prompt(messages)
        fields: dict[str, Any] = {
            "enable_thinking": self.llm.enable_thinking,
            "trust_control_tokens": self.llm.trust_control_tokens,
        }
        if self.templates_chats:
            fields["as_text"] = self.is_migrated
            return Chat(to_dicts(messages), template_arguments=self.template_arguments, **fields | arguments)
        if any(map(has_images, messages)):
            raise InvalidRequestError(
                "A message holds an ImageBlock, which needs an image-text model and its own chat template, without "
                "messages_to_prompt or apply_chat_template=False."
            )
        forced = arguments.get("tool_choice") not in (None, "auto", "none")
        if arguments.get("tools") or forced or (not self._has_own_chat_format and any(map(tool_calls, messages))):
            raise UnsupportedError(
                "Tools need the tokenizer's chat template. Use a model that has one, without messages_to_prompt or "
                "apply_chat_template=False, or use ReActAgent."
            )
        write = self.llm.messages_to_prompt or generic_messages_to_prompt
        return self._in_own_format(
            lambda texts: write(list(map(_with_text, messages, texts))),
            [message.content or "" for message in messages],
            {place for place, message in enumerate(messages) if message.role == MessageRole.ASSISTANT},
            arguments.get("trust_control_tokens"),
        )

    def filled(self, fill: Callable[..., str], values: Mapping[str, Any]) -> str:
        """The text that `fill` makes of a prompt template's `values`, such as a question and retrieved documents."""
        names = [name for name, value in values.items() if isinstance(value, str)]

        def write(texts: Sequence[str]) -> str:
            return fill(**{**values, **dict(zip(names, texts, strict=True))})

        prompt = self._in_own_format(write, [values[name] for name in names])
        return _remembering(prompt.text, prompt)

    def with_system_prompt(self, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
        """Once only, and in one message with the chat's own, since many templates take no more than one."""
        if not (system := self.llm.system_prompt):
            return list(messages)
        if not messages or messages[0].role != MessageRole.SYSTEM:
            return [ChatMessage(role=MessageRole.SYSTEM, content=system), *messages]
        if f"{messages[0].content}\n".startswith(f"{system}\n"):
            return list(messages)
        return [prefixed(system, messages[0]), *messages[1:]]

    def written(self, prompt: Chat | Text) -> str:
        return _remembering(self.llm._model.written(prompt), prompt)

    def length(self, prompt: Chat | Text) -> int:
        return self.llm._model.length(prompt)

    def uncounted_tokens(self, encode: Callable[[str], list[int]]) -> int:
        """What is added after LlamaIndex has packed a prompt: the template, the user's format, a parser's orders."""
        lengths = []
        for roles in _PROBES:
            chat = ChatPromptTemplate([ChatMessage(role=MessageRole(role), content="x") for role in roles])
            if self.takes_messages:
                lengths.append(self.length(self.chat(self.llm._get_messages(chat))))
            else:
                prompt = chat if len(roles) > 1 else PromptTemplate("x")
                lengths.append(self.length(self.text(self.llm._get_prompt(prompt), formatted=True)))
        return max(0, max(lengths) - len(encode(self.llm.system_prompt or "")))  # which LlamaIndex counts

    @property
    def is_migrated(self) -> bool:
        return self.llm.stock_text and not self.llm.template_text

    def _as_huggingface_llm(self, text: str, streams: bool) -> str:
        """Only its stream adds the system prompt, and only its whole answer uses `completion_to_prompt`."""
        llm = self.llm
        text = llm.query_wrapper_prompt.format(query_str=text) if llm.query_wrapper_prompt else text
        if streams:
            return f"{llm.system_prompt} {text}" if llm.system_prompt else text
        return (llm.completion_to_prompt or default_completion_to_prompt)(text)

    @property
    def _has_template(self) -> bool:
        template = self.template_arguments.get("chat_template", self.tokenizer.chat_template)
        return self.apply_chat_template and template is not None

    @property
    def _has_own_text_format(self) -> bool:
        wraps = self.llm.query_wrapper_prompt is not None
        return wraps or self.llm.completion_to_prompt is not default_completion_to_prompt

    @property
    def _has_own_chat_format(self) -> bool:
        return self.llm.messages_to_prompt is not generic_messages_to_prompt

    def _in_own_format(
        self,
        write: Callable[[Sequence[str]], str],
        texts: Sequence[str],
        replies: Container[int] = (),
        trust: bool | None = None,
    ) -> Text:
        if self.llm.trust_control_tokens if trust is None else trust:
            return Text(write(texts), as_turn=False)
        return in_own_format(self.tokenizer, write, texts, replies)


def _remembering(text: str, prompt: Chat | Text) -> Written:
    written = Written(text)
    written.prompt = prompt
    return written


def _with_text(message: ChatMessage, text: str) -> ChatMessage:
    if text == (message.content or ""):
        return message
    others = [block for block in message.blocks if not isinstance(block, TextBlock)]
    return message.model_copy(update={"blocks": [TextBlock(text=text), *others]})
