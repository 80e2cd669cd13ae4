"""What each of two ranks runs for tests/distributed/test_peers.py."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import pagedllm
import ranks
import tiny
from pagedllm import LLM, EngineError, InvalidRequestError, SamplingParams, UnsupportedError

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])


def assert_all_ranks_have(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    assert values[0] == values[1]


for kind, size in (
    ("one-kv-head", "tensor_parallel_size"),
    ("one-kv-head", "pipeline_parallel_size"),
    ("granite", "pipeline_parallel_size"),
    ("phi3", "tensor_parallel_size"),
):
    # The ranks disagree about their memory, their generators and the time.
    pool = (12 + 5 * rank) * tiny.PAGE_BYTES
    with LLM(folder / kind, **{size: 2}, kv_cache_memory_bytes=pool, **ranks.SMALL_POOL) as llm:
        ranks.assert_answers_as_one_process(llm, kind)
        torch.manual_seed(rank)
        stream = llm.stream("Hello", SamplingParams(max_tokens=100, ignore_eos=True))
        first = [next(stream).outputs[0].token_ids for _ in range(3)]
        time.sleep(0.1 * rank)
        stream.close()
        (output,) = llm.generate("Again", SamplingParams(max_tokens=20))
        assert_all_ranks_have((first, output.outputs[0].token_ids, llm.stats().steps))
        with pytest.raises(EngineError, match="different prompts"):
            llm.generate([f"Rank {rank}"] * 2)  # the second is cancelled while the next call begins
        llm.generate("Together again")

with pytest.raises(InvalidRequestError, match="torchrun started 2 ranks"):
    LLM(folder / "dense", tensor_parallel_size=4)
with pytest.raises(UnsupportedError, match="which the kernels lack"):
    LLM(folder / "masked", pipeline_parallel_size=2)
with pytest.raises(InvalidRequestError, match="may take 1 bytes"):
    LLM(folder / "dense", tensor_parallel_size=2, kv_cache_memory_bytes=1 if rank else None)

model = AutoModelForCausalLM.from_pretrained(folder / "dense", distributed_config=DistributedConfig(tp_size=2))
inputs = tiny.padded(tiny.prompts(5, 40, 18)) | {"max_new_tokens": 20}
for more in ({}, {"num_beams": 2}):
    time.sleep(0.1 * rank)
    assert torch.equal(
        tiny.assert_paged_is_stock(model, **inputs, **more), ranks.model("dense").generate(**inputs, **more)
    )
tiny.assert_paged_is_stock(model, **inputs, output_logits=True, return_dict_in_generate=True)
assert pagedllm.stats(model).kv_bytes == pagedllm.stats(model).pages_total * tiny.PAGE_BYTES
if rank:
    model.model.layers[0].self_attn.v_proj.weight.data.to_local().neg_()
tiny.assert_paged_is_stock(model, **inputs)

# The engine that a change replaces is still at work.
llm = LLM(model, tiny.tokenizer())
stream = llm.stream("Hello", tiny.greedy(30))
next(stream)
time.sleep(0.02 * rank)
(output,) = LLM(model, tiny.tokenizer(), max_num_seqs=3).generate("Hello", tiny.greedy(30))
assert [token for delta in stream for token in delta.outputs[0].token_ids] == output.outputs[0].token_ids[1:]

# As under accelerate launch: a whole model in each process, with calls of its own.
own = tiny.model(seed=rank)
for _ in range(1 + rank):
    tiny.assert_paged_is_stock(own, **tiny.padded(tiny.prompts(4 + rank, seed=rank)), max_new_tokens=5)
(folder / f"done{rank}").touch()
dist.destroy_process_group()
