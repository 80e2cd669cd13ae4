"""What a GPU needs of a step, checked without one."""

import dataclasses
from array import array
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import pagedllm_kernels
import tiny
from pagedllm.models.attach import attach
from pagedllm.models.attention import PackedRow
from pagedllm.runner.batch import pack
from pagedllm.runner.pool import Pool
from pagedllm.step import Chunk, Draw, Sampling
from pagedllm_kernels import AttentionBatch, reference


# Opaque to the tracer, as a kernel launch is to a CUDA graph.
@torch.library.custom_op("pagedllm_tests::write_kv", mutates_args=("keys", "values"))
def write_kv(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    reference.write_kv(key, value, keys, values, slots)


@torch.library.custom_op("pagedllm_tests::attend", mutates_args=())
def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: list[Tensor],
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    return reference.paged_attention(query, keys, values, AttentionBatch(*batch, 1), scale, window, softcap)


OPAQUE = SimpleNamespace(
    new_cache=reference.new_cache,
    write_kv=write_kv,
    paged_attention=lambda query, keys, values, batch, *rest: attend(
        query, keys, values, [batch.query_starts, batch.context_lengths, batch.page_table], *rest
    ),
)


def packed(*chunks):
    draw = Draw(Sampling(), 0, 0, None, None, None)
    plan = [Chunk(start, array("i", tokens), array("i", pages), draw, None) for start, tokens, pages in chunks]
    return pack(plan, 16, torch.device("cpu"))


def tensors(row):
    batch = row.attention
    return (
        row.tokens,
        row.positions,
        row.logit_rows,
        row.slots,
        batch.query_starts,
        batch.context_lengths,
        batch.page_table,
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_a_traced_decode_step_replays_on_new_inputs(family, monkeypatch):
    """Tracing raises on a host synchronisation, and a value baked into the trace gives wrong logits."""
    monkeypatch.setattr(pagedllm_kernels, "for_device", lambda device: reference)
    model = tiny.model(family)
    paged = dataclasses.replace(attach(model), kernels=OPAQUE)
    pool = Pool(paged, 16)
    pool.grow(8)
    first, second = tiny.prompts(25, 18)
    paged.forward(packed((0, first[:-1], [3, 1]), (0, second[:-1], [0, 2])), pool.caches)

    def step(*inputs):
        return paged.forward(PackedRow(*inputs[:4], AttentionBatch(*inputs[4:], 1)), pool.caches)

    graph = make_fx(step)(*tensors(packed((0, [7], [4, 5]), (0, [8], [6, 7]))))
    logits = graph(*tensors(packed((24, first[-1:], [3, 1]), (17, second[-1:], [0, 2]))))

    expected = torch.stack([tiny.stock_logprobs(model, row)[-1] for row in (first, second)])
    torch.testing.assert_close(logits.log_softmax(-1), expected, atol=2e-4, rtol=0)
    launches = [str(node.target) for node in graph.graph.nodes if "pagedllm_tests" in str(node.target)]
    assert len(launches) == 2 * model.config.num_hidden_layers


def test_a_step_reaches_the_device_in_one_buffer():
    batch = packed((15, [7, 8], [4, 2]), (0, [9], [1]))
    assert (batch.slots.tolist(), batch.positions.tolist()) == ([79, 32, 16], [15, 16, 0])
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors(batch)[3:]}) == 1
