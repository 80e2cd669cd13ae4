"""Tiny random models whose answers depend on their context, and stock's answers to compare with."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import pagedllm
from pagedllm import SamplingParams
from pagedllm.engine import call
from pagedllm.models.private_names import CACHE_ARGUMENT as CACHE
from pagedllm.runner.pool import Pool

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 259
PAD, BOS, EOS = 0, 1, 2
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

_WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **_WINDOWED},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 20},
    "gemma": {"head_dim": 24},
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 1.0, "attn_implementation": "eager", **_WINDOWED},
    "gemma3_text": {"head_dim": 16, **_WINDOWED},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
# One page of the default model: 2 layers, keys and values, 2 heads of 16, 16 tokens, 4 bytes.
PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4


def model(family="llama", device="cpu", seed=0, **changes):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": None,
        **FAMILIES.get(family, {}),
        **changes,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).to(device).eval()


def tokenizer():
    """One token a byte, so that any character beyond ASCII spans several."""
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
        padding_side="left",
        chat_template="<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant{{ mood }}:{% endif %}",
    )


def prompts(*lengths, shared=0, seed=0):
    rng = random.Random(seed)
    prefix = rng.choices(range(3, VOCAB), k=shared)
    return [prefix + rng.choices(range(3, VOCAB), k=length) for length in lengths]


def padded(rows, device="cpu", side="left"):
    def pad(row, filler):
        gap = [filler] * (max(map(len, rows)) - len(row))
        return gap + row if side == "left" else row + gap

    return {
        "input_ids": torch.tensor([pad(row, PAD) for row in rows], device=device),
        "attention_mask": torch.tensor([pad([1] * len(row), 0) for row in rows], device=device),
    }


def as_prompts(rows):
    return [{"prompt_token_ids": row} for row in rows]


def greedy(max_tokens, **more):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **{"ignore_eos": True, **more})


def solo(model, prompt, max_new_tokens, **arguments):
    """Stock's answer to one prompt on its own."""
    inputs = padded([prompt], model.device)
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, backend="transformers", **arguments)
    return output[0, len(prompt) :].tolist()


def stock_logprobs(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def table(logprobs):
    """`[tokens, vocab]` from the logprobs of a request that asked for the whole vocabulary."""
    return torch.tensor([[found[token].logprob for token in range(VOCAB)] for found in logprobs])


def assert_logits_are_stocks(llm, model, rows, max_tokens=24):
    outputs = llm.generate(as_prompts(rows), greedy(max_tokens, logprobs=VOCAB))
    for row, output in zip(rows, outputs, strict=True):
        answer = output.outputs[0]
        expected = stock_logprobs(model, row + answer.token_ids)[len(row) - 1 : -1]
        torch.testing.assert_close(table(answer.logprobs), expected, atol=2e-4, rtol=0)
        assert answer.token_ids == expected.argmax(-1).tolist()
    return outputs


def assert_paged_is_stock(model, **arguments):
    """Returns the result, having shown that the engine made it, and let go of its pages."""
    torch.manual_seed(0)
    expected = model.generate(**arguments, backend="transformers")
    before = pagedllm.stats(model).steps
    torch.manual_seed(0)
    with mock.patch.object(call, "draw_seed", wraps=call.draw_seed) as seeds:
        actual = model.generate(**arguments, backend="paged")
    assert pagedllm.stats(model).steps > before
    assert pagedllm.stats(model).pages_in_use == 0
    if seeds.called and arguments.get("output_scores"):  # the engine drew for itself, and the scores must fit its draws
        with drawing(actual, arguments.get("eos_token_id") or []):
            expected = model.generate(**arguments, backend="transformers")
    assert_same_output(actual, expected)
    return actual


def drawing(output, ends=()):
    """Makes stock draw the answers of `output`, each token of which it must find possible."""
    answers = output.sequences[:, -len(output.scores) :]
    ending = torch.isin(answers, torch.tensor(ends, device=answers.device)).int()
    steps = zip(answers.T, (ending.cumsum(1) > ending).T, strict=True)

    def draw(probabilities, num_samples):
        tokens, ended = next(steps)
        assert ((probabilities.gather(1, tokens[:, None])[:, 0] > 0) | ended | (tokens == PAD)).all()
        return tokens[:, None]

    return mock.patch.object(torch, "multinomial", draw)


def assert_same_output(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        actual, expected = {"sequences": actual}, {"sequences": expected}
    assert list(actual.keys()) == list(expected.keys())
    for name in expected.keys() - {CACHE}:
        close = name in ("scores", "logits", "sequences_scores", "hidden_states")
        torch.testing.assert_close(actual[name], expected[name], atol=5e-4 * close, rtol=1e-4 * close)


class Recorder:
    """A streamer."""

    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


def pool_of_nan():
    grow = Pool.grow

    def grow_with_nan(pool, pages):
        had = pool.pages
        grow(pool, pages)
        for keys, values in pool.past.caches:
            keys[had:] = values[had:] = torch.nan

    return mock.patch.object(Pool, "grow", grow_with_nan)


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name == "pagedllm-engine"]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


@contextlib.contextmanager
def meanwhile(first, then):
    """Call `first` and then `then` on another thread."""
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(first)
        waiting.add_done_callback(lambda _: then())
        yield
        waiting.result()
