"""Tiny checkpoints for tests that split a model, and what any layout of one must do."""

import torch

import tiny
from pagedllm import LLM, SamplingParams

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
KINDS = {
    "dense": ("llama", {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 4}),
    "moe": ("qwen3_moe", _EXPERTS),
    "one-kv-head": ("gemma3_text", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "granite": ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "phi3": ("phi3", {}),
    "masked": ("doge", {}),  # its first layer is refused
}
SMALL_POOL = {"max_num_batched_tokens": 48, "max_model_len": 160, "cpu_offload_kv_bytes": 2**20}


def model(kind):
    family, changes = KINDS[kind]
    made = tiny.model(family, **changes)
    for parameter in made.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return made


def save(kind, folder):
    model(kind).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def pool_bytes(kind, shards, stages):
    """Room for 12 pages on each rank."""
    config = model(kind).config
    return 12 * tiny.PAGE_BYTES * config.num_hidden_layers // 2 // stages // (2 if shards > 1 else 1)


def assert_answers_as_one_process(llm, kind):
    stock, rows = model(kind), tiny.prompts(3, 20, 9, 14, shared=32)
    tiny.assert_logits_are_stocks(llm, stock, rows[:2], 6)
    outputs = llm.generate(tiny.as_prompts(rows), tiny.greedy(40), use_tqdm=False)
    assert [output.outputs[0].token_ids for output in outputs] == [tiny.solo(stock, row, 40) for row in rows]

    params = [
        SamplingParams(seed=1, top_p=0.9, max_tokens=20, n=2),
        SamplingParams(seed=2, max_tokens=20, structured_outputs={"regex": "[a-z]{12}"}),
        SamplingParams(temperature=0, max_tokens=20, repetition_penalty=1.3),
    ]
    split, whole = (
        [output.outputs for output in each.generate(["Hello"] * 3, params, use_tqdm=False)]
        for each in (llm, LLM(stock, tiny.tokenizer()))
    )
    assert split == whole

    tiny.assert_logits_are_stocks(llm, stock, tiny.prompts(90, 90, seed=1), 1)  # which evicts the others
    reloaded = llm.stats().reloaded_pages
    assert tiny.assert_logits_are_stocks(llm, stock, rows[1:2], 2)[0].num_cached_tokens == 48
    assert llm.stats().reloaded_pages > reloaded
    assert llm.stats().cached_tokens > 0 == llm.stats().pages_in_use
