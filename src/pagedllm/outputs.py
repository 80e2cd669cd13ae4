"""What pagedllm hands back."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before penalties and temperature. Rank 1 is the likeliest."""

    logprob: float
    rank: int
    decoded_token: str | None


class Likelihood(NamedTuple):
    """The sum of a continuation's log-probabilities, and whether each of its tokens was the likeliest."""

    logprob: float
    is_greedy: bool


@dataclass(frozen=True)
class ToolCall:
    """The model's wish to call a tool. It can go back in an assistant message's `tool_calls` as it is."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class InvalidToolCall:
    """What the model wrote as a call, but cannot be read as one. `name` is the tool's, if that much can be."""

    id: str
    name: str | None
    text: str
    error: str


@dataclass
class CompletionOutput:
    """One answer, or in a stream the part of it that is new.

    Attributes:
        index: Which of the prompt's `n` answers this is.
        text: What the model wrote, with its reasoning, but without other special tokens or the stop string. Where
            tools were offered, it is `content`.
        token_ids: Every token drawn, including those that ended the answer.
        finish_reason: "stop", "length" or "tool_calls"; `None` in a stream, until the answer's last delta.
        stop_reason: The stop string or `stop_token_ids` entry that ended it, if one did.
        logprobs: For each token, its own and the likeliest tokens' log-probabilities, if asked for.
        cumulative_logprob: The sum of the answer's log-probabilities so far, if `logprobs` was asked for.
        tool_calls: The calls that the answer makes. In a stream they come with its last delta.
        invalid_tool_calls: Those that are malformed, or were cut off. They too come with the last delta.
        content: The answer itself, without reasoning or calls.
        reasoning: What the model wrote before it answered, without the markers around it.
        lora_request: The one that it was given, if any.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: int | str | None
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    tool_calls: list[ToolCall] = field(default_factory=list)
    invalid_tool_calls: list[InvalidToolCall] = field(default_factory=list)
    content: str = ""
    reasoning: str = ""
    lora_request: Any = field(default=None, compare=False, repr=False)

    def finished(self) -> bool:
        """Whether the answer has ended."""
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its answers.

    Attributes:
        request_id: A name that no other prompt in this process has.
        prompt: The text, after any chat template; `None` for a prompt given as token ids.
        prompt_token_ids: The tokens that the model saw.
        prompt_logprobs: As `CompletionOutput.logprobs`, with `None` for the first token.
        num_cached_tokens: How many prompt tokens came from the prefix cache.
        outputs: The `n` answers; in a stream, one delta.
        finished: Whether all the answers have ended.
        lora_request: The one that it was given, if any.
    """

    # vLLM's, which by default are None there too.
    metrics: ClassVar[None] = None
    encoder_prompt: ClassVar[None] = None
    encoder_prompt_token_ids: ClassVar[None] = None
    kv_transfer_params: ClassVar[None] = None

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    finished: bool
    lora_request: Any = field(default=None, compare=False, repr=False)


@dataclass
class BeamSearchSequence:
    """One result of a beam search. As in vLLM, `tokens` and `text` begin with the prompt.

    Attributes:
        tokens: The prompt's, and then the answer's.
        logprobs: For each token of the answer, the log-probabilities of the candidates for its place.
        cum_logprob: The sum of the answer's log-probabilities.
        text: `tokens` as text; `None` without a tokenizer.
        finish_reason: "stop" or "length".
        stop_reason: `None`, since only the end token stops a beam.
        lora_request: The one that it was given, if any.
    """

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    text: str | None
    finish_reason: str
    stop_reason: None = None
    lora_request: Any = field(default=None, compare=False, repr=False)


@dataclass
class BeamSearchOutput:
    """The best `sequences` for one prompt, with the best of all first."""

    sequences: list[BeamSearchSequence]


@dataclass(frozen=True)
class Stats:
    """A model's engine at one moment.

    The fields from `steps` to `accepted_tokens`, and the last two, are counters and only rise.
    Times are in seconds. They and the throughput are means over the last 1,000 requests or steps.

    Attributes:
        running: Requests in the batch.
        waiting: Requests in the queue.
        pages_total: Pages in the pool, which grows on demand.
        pages_in_use: Pages that live requests hold.
        pages_cached: Pages that no request holds, kept for their prefix.
        kv_bytes: The pool's size.
        steps: Forward passes.
        peak_running: The most requests that have been in the batch at once.
        prompt_tokens: Prompt tokens admitted.
        cached_tokens: Those of them that came from the prefix cache.
        generated_tokens: Tokens drawn.
        preemptions: Times that a request gave up its pages, to be recomputed later.
        draft_tokens: Tokens that speculation guessed.
        accepted_tokens: Those of them that were right.
        tokens_per_second: Tokens drawn, over the time in which the engine had work.
        queue_time: From a request's making to its first step.
        time_to_first_token: From its making to its first token.
        time_between_tokens: Within the answers that have ended.
        cache_hit_rate: `cached_tokens` over `prompt_tokens`.
        host_pages: Pages in the host tier.
        host_kv_bytes: Their size, which is at most `cpu_offload_kv_bytes`.
        offloaded_pages: Pages copied to the host tier.
        reloaded_pages: Pages copied back from it.
    """

    running: int = 0
    waiting: int = 0
    pages_total: int = 0
    pages_in_use: int = 0
    pages_cached: int = 0
    kv_bytes: int = 0
    steps: int = 0
    peak_running: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    tokens_per_second: float = 0.0
    queue_time: float = 0.0
    time_to_first_token: float = 0.0
    time_between_tokens: float = 0.0
    cache_hit_rate: float = 0.0
    host_pages: int = 0
    host_kv_bytes: int = 0
    offloaded_pages: int = 0
    reloaded_pages: int = 0
