"""Edits of the model, beside running calls too, never reach a call that starts after them."""

import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch

import pagedllm
import tiny
from gate import gate
from pagedllm import LLM, UnsupportedError
from pagedllm.models import attach
from pagedllm.models.watching.weights import Weights

(ROW,) = tiny.prompts(40)
PROMPT = {"prompt_token_ids": ROW}


@pytest.fixture
def digests():
    with mock.patch.object(Weights, "digest", autospec=True, side_effect=Weights.digest) as digest:
        yield digest


@contextlib.contextmanager
def one_neuron_edited(model):
    row = model.model.layers[0].self_attn.v_proj.weight.data[3]
    row.mul_(-32)
    yield
    row.div_(-32)


@contextlib.contextmanager
def swapped(model):
    weight = model.model.layers[0].self_attn.v_proj.weight
    own, weight.data = weight.data, weight.data.flip(0)
    yield
    weight.data = own


def assert_next_turn_is_stocks(llm, model, answer):
    tiny.assert_logits_are_stocks(llm, model, [ROW + answer], 2)


@pytest.mark.parametrize("edit", [one_neuron_edited, swapped])
@pytest.mark.parametrize("first", [0, 3], ids=["from the prompt on", "for a few tokens"])
def test_an_edit_that_is_undone_during_a_stream_spoils_no_page(edit, first):
    model = tiny.model()
    llm = LLM(model, speculative_config=None)
    stream = llm.stream(PROMPT, tiny.greedy(300))
    deltas = [next(stream) for _ in range(first)]
    with edit(model):
        steps = llm.stats().steps
        deltas.append(next(stream))
        tiny.eventually(lambda: llm.stats().steps > steps + 2)
    answer = [token for delta in (*deltas, *stream) for token in delta.outputs[0].token_ids]
    assert_next_turn_is_stocks(llm, model, answer)


@pytest.mark.parametrize("edit", [one_neuron_edited, swapped])
def test_an_edit_that_a_callback_makes_and_undoes_spoils_no_page(edit):
    model, edits = tiny.model(), contextlib.ExitStack()

    def processor(tokens, scores):
        edits.enter_context(edit(model)) if tokens.shape[1] == 45 else edits.close()
        return scores

    output = model.generate(**tiny.padded([ROW]), max_new_tokens=40, logits_processor=[processor], backend="paged")
    assert_next_turn_is_stocks(LLM(model), model, output[0, 40:].tolist())
    assert pagedllm.stats(model).cached_tokens == 32


def test_an_edit_by_another_thread_between_the_check_and_the_prompt_spoils_no_page():
    model = tiny.model()
    llm = LLM(model)
    with ThreadPoolExecutor(1) as thread, gate() as held:
        call = thread.submit(llm.generate, PROMPT, tiny.greedy(20))
        held.reached.wait(30)
        with one_neuron_edited(model):
            held.opened.set()
            (output,) = call.result()
    assert_next_turn_is_stocks(llm, model, output.outputs[0].token_ids)


def test_a_lone_blocking_call_reads_the_weights_once_and_keeps_its_answer(digests):
    model = tiny.model()
    llm = LLM(model)
    with mock.patch("threading.enumerate", return_value=[threading.current_thread()]):
        (output,) = llm.generate(PROMPT, tiny.greedy(30))
        assert digests.call_count == 1
        assert_next_turn_is_stocks(llm, model, output.outputs[0].token_ids)
    assert (digests.call_count, llm.stats().cached_tokens) == (2, 64)


def test_calls_that_arrive_together_share_their_reads(digests):
    llm = LLM(tiny.model())
    with ThreadPoolExecutor(9) as threads, gate() as held:
        calls = [threads.submit(llm.generate, {"prompt_token_ids": [5]}, tiny.greedy(2))]
        held.reached.wait(30)
        calls += [
            threads.submit(llm.generate, prompt, tiny.greedy(4)) for prompt in tiny.as_prompts(tiny.prompts(*[20] * 8))
        ]
        tiny.eventually(lambda: held.submitted == 9)
        held.opened.set()
    assert [len(call.result()) for call in calls] == [1] * 9
    assert digests.call_count == 2


def test_nothing_is_read_where_no_page_could_be_kept_or_no_weight_edited(digests, tmp_path):
    LLM(tiny.model()).generate({"prompt_token_ids": ROW[:5]}, tiny.greedy(5))
    LLM(tiny.model(), enable_prefix_caching=False).generate(PROMPT, tiny.greedy(5))
    tiny.model().save_pretrained(tmp_path)
    named = LLM(tmp_path, tiny.tokenizer())
    answer = [token for delta in named.stream(PROMPT, tiny.greedy(30)) for token in delta.outputs[0].token_ids]
    assert named.generate({"prompt_token_ids": ROW + answer})[0].num_cached_tokens == 64
    assert not digests.called


def test_a_returned_cache_is_not_computed_from_edited_weights():
    model = pagedllm.enable(tiny.model(), kv_cache_memory_bytes=8 * tiny.PAGE_BYTES)  # too small to copy it from
    output = model.generate(**tiny.padded([ROW]), max_new_tokens=2, return_dict_in_generate=True, backend="paged")
    with one_neuron_edited(model), pytest.raises(UnsupportedError, match="changed since"):
        output[tiny.CACHE].get_seq_length()


def with_two_adapters():
    def config():
        return peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")

    model = peft.get_peft_model(tiny.model(), config(), "one")
    model.add_adapter("two", config())
    return model.eval()


@pytest.mark.parametrize("undone", [False, True])
@pytest.mark.parametrize("shadow", [1, 2])
def test_an_adapter_that_is_switched_while_a_shadow_is_made_is_not_kept(shadow, undone):
    model, real, made = with_two_adapters(), attach.make_shadow, []
    inputs = tiny.padded([ROW]) | {"max_new_tokens": 6}

    def make_shadow(*arguments):
        made.append(1)
        if len(made) == shadow:
            model.set_adapter("two")
        try:
            return real(*arguments)
        finally:
            if undone:
                model.set_adapter("one")

    with mock.patch.object(attach, "make_shadow", make_shadow), contextlib.suppress(UnsupportedError):
        model.generate(**inputs, backend="paged")
    assert len(made) >= shadow
    tiny.assert_paged_is_stock(model, **inputs)
    assert not any(choice.failed for choice in LLM(model)._calls.engine().model.choices)


def test_an_edit_during_the_trial_leaves_no_lasting_refusal():
    model, real = tiny.model(), attach.Probe.discover

    def discover(probe, paged):
        with one_neuron_edited(model):
            return real(probe, paged)

    with mock.patch.object(attach.Probe, "discover", discover), pytest.raises(UnsupportedError):
        LLM(model)
    tiny.assert_logits_are_stocks(LLM(model), model, [ROW], 2)


class Editor:
    """Edits of every kind, each chosen by `rng`."""

    def __init__(self, model, rng):
        self.model, self.rng, self.body = model, rng, model.get_base_model()
        self.weight = self.body.model.layers[0].self_attn.k_proj.weight

    def row(self, meanwhile):
        self.body.model.embed_tokens.weight.data[self.rng.choice(ROW[:32])].neg_()

    def neuron(self, meanwhile):
        self.weight.data[self.rng.randrange(32)].neg_()

    def optimiser_step(self, meanwhile):
        self.weight.grad = torch.randn(
            self.weight.shape, generator=torch.Generator().manual_seed(self.rng.randrange(99))
        )
        torch.optim.SGD([self.weight], lr=0.05, fused=True).step()

    def adapter(self, meanwhile):
        self.model.set_adapter("two" if self.model.active_adapter == "one" else "one")

    def swap_and_back(self, meanwhile):
        own, self.weight.data = self.weight.data, self.weight.data.flip(0)
        meanwhile()
        self.weight.data = own

    def neuron_and_back(self, meanwhile):
        (row := self.weight.data[self.rng.randrange(32)]).neg_()
        meanwhile()
        row.neg_()


@pytest.mark.parametrize("seed", range(2))
def test_each_call_that_starts_after_an_edit_equals_stock(seed):
    """Two threads call without pause. An edit starts at any moment, and each then checks a call with none beside it."""
    rng, model = random.Random(seed), with_two_adapters()
    llm, editor, rows = LLM(model), Editor(model, rng), [ROW]
    kinds = [getattr(editor, name) for name in vars(Editor) if not name.startswith("_")]

    def call(row, streams):
        prompt, params = {"prompt_token_ids": row}, tiny.greedy(18)
        outputs = llm.stream(prompt, params) if streams else llm.generate(prompt, params)
        return [token for output in outputs for token in output.outputs[0].token_ids]

    def keep_calling(rng):
        while not edited.is_set():
            with contextlib.suppress(UnsupportedError):  # the edit may harm this call
                row = rng.choice(rows)
                rows.append((row + call(row, rng.random() < 0.5))[:110])

    def meanwhile():
        steps = llm.stats().steps + rng.randrange(3, 25)
        tiny.eventually(lambda: llm.stats().steps >= steps)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(2) as threads:
            for edit in rng.sample(kinds * 2, 2 * len(kinds)):
                edited = threading.Event()
                callers = [threads.submit(keep_calling, random.Random(rng.random())) for _ in range(2)]
                try:
                    meanwhile()
                    edit(meanwhile)
                finally:
                    edited.set()
                for caller in callers:
                    caller.result()
                list(threads.map(lambda row: tiny.assert_logits_are_stocks(llm, model, [row], 2), rows[-2:]))
    finally:
        sys.setswitchinterval(interval)
    assert llm.stats().cached_tokens > 0
