"""A batch-inference stage for Ray Data. It needs the extra `[ray]`."""

import math
import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import ray
import torch
from ray.data import ActorPoolStrategy, Dataset

from pagedllm.checks import require, require_integer
from pagedllm.errors import EngineError, InvalidRequestError, PagedLLMError, without_index
from pagedllm.llm import LLM
from pagedllm.opening import Opening
from pagedllm.options import Options
from pagedllm.outputs import RequestOutput
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.prompts import Chat, Text

__all__ = ["generate"]

# A replica works on this many blocks at once, so that one's stragglers share their steps with the next.
_BLOCKS_AT_ONCE = 4
# Ray must keep CPUs for the stages that read and write, so a replica reserves less than it uses.
_RESERVED_CPUS = 0.5
_THREADS = "OMP_NUM_THREADS"
_LOADING = ("tokenizer", "dtype", "trust_remote_code", "model_kwargs")
_RESULT = pa.schema(
    [
        ("generated_text", pa.string()),
        ("generated_reasoning", pa.string()),
        ("finish_reason", pa.string()),
        ("prompt_tokens", pa.int64()),
        ("generated_tokens", pa.int64()),
        ("error", pa.string()),
    ]
)


def generate(
    dataset: Dataset,
    model: str | os.PathLike[str],
    sampling_params: SamplingParams,
    *,
    column: str = "prompt",
    apply_chat_template: bool = True,
    enable_thinking: bool | None = None,
    trust_control_tokens: bool = False,
    replicas: int = 1,
    resources: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> Dataset:
    """`dataset`, with each row's answer in new columns. Like any stage, it runs when its result is used.

    The columns are `generated_text`, `generated_reasoning`, `finish_reason`, `prompt_tokens`, `generated_tokens`
    and `error`. A row that cannot be run has its reason in `error`, and nulls in the others.

    Args:
        model: A hub id, or a folder that every node can read.
        column: It holds text, or lists of messages.
        apply_chat_template: Whether text is a user's turn, where the model has a template and it is not applied yet.
        enable_thinking: Whether the model reasons before it answers, where its template has the choice.
        trust_control_tokens: Whether a control token that is spelled in a row counts as one.
        replicas: How many copies of the model to run, each with an engine.
        resources: Ray's options for a replica. By default it takes a GPU for each rank, if the cluster has any,
            and otherwise runs on its share of its node's cores.
        **arguments: Those of `LLM`.
    """
    require(isinstance(model, str | os.PathLike), "model", "a hub id or a folder", type(model).__name__)
    require(isinstance(sampling_params, SamplingParams), "sampling_params", "SamplingParams", sampling_params)
    for name, plain in (("n", 1), ("logprobs", None), ("prompt_logprobs", None)):
        given = getattr(sampling_params, name)
        require(given == plain, name, f"{plain}, since a row has a place for one text", given)
    require_integer("replicas", replicas, 1)
    keywords = {name: value for name, value in arguments.items() if name not in _LOADING}
    opening, params = Opening("auto", False, arguments.get("model_kwargs"), keywords), sampling_params.clone()
    if opening.seed is not None and params.seed is None and params.temperature:
        raise InvalidRequestError(
            "With seed, every replica would draw the same samples, and rows reach them in no fixed order. Leave it "
            "out. For a run that repeats, give SamplingParams a seed: equal prompts then get equal answers."
        )
    options = Options().updated(opening.options)
    if not ray.is_initialized():
        ray.init()
    needs: dict[str, Any] = (
        {"num_gpus": options.ranks} if ray.cluster_resources().get("GPU") else {"num_cpus": _RESERVED_CPUS}
    )
    needs.update(resources or {})
    # Ray gives a replica a thread for each whole CPU that it reserves.
    chosen = needs.get("num_gpus") or needs.get("num_cpus", 0) >= 1 or _wants_one_thread()
    chat = {"enable_thinking": enable_thinking, "trust_control_tokens": trust_control_tokens}
    # A reader's blocks can hold a million short rows, which would all go to one replica and be lost with it.
    return dataset.repartition(target_num_rows_per_block=options.max_num_seqs).map_batches(
        _Replica,
        batch_format="pyarrow",
        batch_size=None,
        compute=ActorPoolStrategy(
            size=replicas,
            max_tasks_in_flight_per_actor=2 * _BLOCKS_AT_ONCE,
            max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE,
            enable_true_multi_threading=True,
        ),
        fn_constructor_args=(os.fspath(model), arguments, params, column, apply_chat_template),
        fn_constructor_kwargs={"sharers": None if chosen else replicas, **chat},
        **needs,
    )


class _Replica:
    """A block's result depends on nothing but the block, so Ray can give a dead replica's blocks to another."""

    def __init__(
        self,
        model: str,
        arguments: dict[str, Any],
        params: SamplingParams,
        column: str,
        as_turn: bool,
        sharers: int | None = None,
        **chat: Any,
    ) -> None:
        if sharers is not None and os.environ.get(_THREADS, "1") == "1":  # any other number is the user's
            torch.set_num_threads(_share_of_cores(ray.nodes(), ray.get_runtime_context().get_node_id(), sharers))
        self._llm = LLM(model, **arguments)
        self._params, self._column, self._as_turn, self._chat = params, column, as_turn, chat

    def __call__(self, block: pa.Table) -> pa.Table:
        if self._column not in block.column_names:
            raise InvalidRequestError(f"There is no column {self._column!r}, only {', '.join(block.column_names)}.")
        if taken := [name for name in _RESULT.names if name in block.column_names]:
            raise InvalidRequestError(f"The dataset already has a column {taken[0]}. Rename it.")
        prompts = [self._prompt(value) for value in block[self._column].to_pylist()]
        outputs = self._answers(prompts)
        # The engine starts afresh, with new workers if one has died. Another block's call may have replaced them.
        if failed := [index for index, output in enumerate(outputs) if isinstance(output, EngineError)]:
            for index, output in zip(failed, self._answers([prompts[index] for index in failed]), strict=True):
                if isinstance(output, EngineError) and output.__cause__ is not None:  # a failed step, not a bad row
                    raise output
                outputs[index] = output
        results = pa.Table.from_pylist([_row(output) for output in outputs], _RESULT)
        return pa.Table.from_arrays([*block.columns, *results.columns], [*block.column_names, *_RESULT.names])

    def _prompt(self, value: Any) -> Chat | Text:
        if isinstance(value, list):
            return Chat(_given(value), **self._chat)
        return Text(value, self._as_turn, chat=self._chat)

    def _answers(self, prompts: list[Chat | Text]) -> list[Any]:
        return self._llm.generate(prompts, self._params, use_tqdm=False, return_exceptions=True)


def _wants_one_thread() -> bool:
    """Ray sets the same for its own workers, and the driver of `ray job submit` inherits it from one."""
    return os.environ.get(_THREADS) == "1" and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ


def _share_of_cores(nodes: list[dict[str, Any]], here: str, replicas: int) -> int:
    """Ray Data spreads replicas evenly over the nodes."""
    cores = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]}
    neighbours = math.ceil(replicas / max(1, sum(count > 0 for count in cores.values())))
    return max(1, int(cores[here] // neighbours))


def _given(value: Any) -> Any:
    """Arrow gives every message the fields that any has, as nulls, and templates ask whether a field is there."""
    if isinstance(value, dict):
        return {key: _given(item) for key, item in value.items() if item is not None or key == "content"}
    return [_given(item) for item in value] if isinstance(value, list) else value


def _row(output: RequestOutput | PagedLLMError) -> dict[str, Any]:
    if isinstance(output, PagedLLMError):
        return {"error": without_index(output)}
    (answer,) = output.outputs
    return {
        "generated_text": answer.content,
        "generated_reasoning": answer.reasoning,
        "finish_reason": answer.finish_reason,
        "prompt_tokens": len(output.prompt_token_ids),
        "generated_tokens": len(answer.token_ids),
    }
