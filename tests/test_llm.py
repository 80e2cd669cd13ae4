import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import set_seed

import pagedllm
import tiny
from gate import gate
from pagedllm import LLM, EngineError, InvalidRequestError, SamplingParams
from pagedllm.text import batch, encoder

TOKENIZER = tiny.tokenizer()
PROMPTS = ["Name three rivers.", "什么是分页注意力？", "{braces} and %s stay text"]
CHAT = [{"role": "user", "content": "Hi {{ there }}"}]


@pytest.fixture
def model():
    return tiny.model()


@pytest.fixture
def llm(model):
    with LLM(model, TOKENIZER) as llm:
        yield llm


def answers(outputs):
    return [[answer.token_ids for answer in output.outputs] for output in outputs]


def first(llm, params, prompt=PROMPTS[0]):
    return llm.generate(prompt, params)[0].outputs[0]


def test_results_are_stocks_and_in_order(llm, model):
    lengths = [30, 2, 11]
    outputs = llm.generate(iter(PROMPTS), [tiny.greedy(length) for length in lengths])
    for prompt, length, output in zip(PROMPTS, lengths, outputs, strict=True):
        (answer,) = output.outputs
        assert (output.prompt, output.prompt_token_ids, output.finished) == (prompt, TOKENIZER.encode(prompt), True)
        assert (answer.token_ids, answer.finish_reason) == (tiny.solo(model, output.prompt_token_ids, length), "length")
        assert answer.text == TOKENIZER.decode(answer.token_ids, skip_special_tokens=True).rstrip("\ufffd")
    assert llm.generate([]) == []


def test_every_end_token_of_the_generation_config_is_honoured(llm, model):
    tokens = first(llm, tiny.greedy(12)).token_ids
    model.generation_config.eos_token_id = [tiny.EOS, tokens[4]]

    ended = first(llm, tiny.greedy(12, ignore_eos=False))
    assert (ended.token_ids, ended.finish_reason, ended.stop_reason) == (tokens[:5], "stop", None)
    assert ended.text == first(llm, tiny.greedy(4)).text
    assert first(llm, tiny.greedy(12)).token_ids == tokens
    longer = first(llm, tiny.greedy(12, ignore_eos=False, min_tokens=7))
    assert longer.token_ids == tiny.solo(model, TOKENIZER.encode(PROMPTS[0]), 12, min_new_tokens=7) != ended.token_ids


def test_stop_token_ids_and_stop_strings(llm):
    whole = first(llm, tiny.greedy(60))
    by_token = first(llm, tiny.greedy(60, stop_token_ids=[whole.token_ids[3]]))
    assert (by_token.token_ids, by_token.stop_reason) == (whole.token_ids[:4], whole.token_ids[3])

    stop = re.search("[!-~]{2}", whole.text[3:]).group()
    before = llm.stats().generated_tokens
    by_text = first(llm, tiny.greedy(60, stop=["never said", stop]))
    assert (by_text.text, by_text.finish_reason, by_text.stop_reason) == (whole.text.split(stop)[0], "stop", stop)
    assert llm.stats().generated_tokens - before == len(by_text.token_ids) < 60


def test_without_sampling_params_the_generation_config_decides(llm, model):
    model.generation_config.update(max_new_tokens=25, repetition_penalty=0.5)
    assert first(llm, None).token_ids == tiny.solo(model, TOKENIZER.encode(PROMPTS[0]), 25, eos_token_id=tiny.EOS)


def test_presence_and_frequency_penalties(llm, model):
    answer = first(llm, tiny.greedy(40, presence_penalty=-1.5, frequency_penalty=0.6)).token_ids
    prompt = TOKENIZER.encode(PROMPTS[0])
    for place, scores in enumerate(tiny.stock_logprobs(model, prompt + answer)[len(prompt) - 1 : -1]):
        counts = torch.tensor(answer[:place], dtype=torch.long).bincount(minlength=tiny.VOCAB)
        assert answer[place] == (scores + 1.5 * (counts > 0) - 0.6 * counts).argmax()
    assert answer != first(llm, tiny.greedy(40)).token_ids


def test_an_answer_ends_at_max_model_len(model):
    llm = LLM(model, TOKENIZER, max_model_len=30)
    assert llm.max_model_len == 30
    for max_tokens in (None, 500):
        answer = first(llm, tiny.greedy(max_tokens))
        assert (len(answer.token_ids), answer.finish_reason) == (30 - len(TOKENIZER.encode(PROMPTS[0])), "length")


def test_a_seed_gives_the_same_answers_alone_batched_and_preempted(llm, model):
    params = SamplingParams(n=3, seed=7, top_p=0.9, max_tokens=40, ignore_eos=True)
    alone = [answers(llm.generate(prompt, params))[0] for prompt in PROMPTS]
    assert len({tuple(tokens) for each in alone for tokens in each}) == 9

    crowded = LLM(model, TOKENIZER, kv_cache_memory_bytes=9 * tiny.PAGE_BYTES, max_num_batched_tokens=11)
    assert answers(crowded.generate(PROMPTS, params)) == alone
    assert crowded.stats().preemptions > 0


def test_set_seed_reproduces_unseeded_sampling(llm):
    def draw(seed):
        set_seed(seed)
        return answers(llm.generate([PROMPTS[0]] * 2, SamplingParams()))

    assert draw(0) == draw(0) != draw(1)
    assert draw(0)[0] != draw(0)[1]


def test_logprobs_are_the_models_own_whatever_the_sampling(llm, model):
    (output,) = llm.generate(PROMPTS[0], SamplingParams(temperature=3, seed=0, repetition_penalty=2, logprobs=2))
    answer = output.outputs[0]
    expected = tiny.stock_logprobs(model, output.prompt_token_ids + answer.token_ids)[
        len(output.prompt_token_ids) - 1 : -1
    ]
    for token, found, row in zip(answer.token_ids, answer.logprobs, expected, strict=True):
        assert set(found) == {token, *row.topk(2).indices.tolist()}
        for key, entry in found.items():
            assert entry.logprob == pytest.approx(row[key].item(), abs=1e-4)
            assert (entry.rank, entry.decoded_token) == ((row >= row[key]).sum(), TOKENIZER.decode([key]))
    assert answer.cumulative_logprob == pytest.approx(
        sum(row[t].item() for t, row in zip(answer.token_ids, expected, strict=True)), abs=1e-3
    )


@pytest.mark.parametrize("options", [{}, {"max_num_batched_tokens": 16, "kv_cache_memory_bytes": 24 * tiny.PAGE_BYTES}])
def test_prompt_logprobs_cover_the_whole_prompt_even_when_it_is_cached(model, options):
    llm = LLM(model, **options)
    rows = tiny.prompts(1, 40, 300, 17)
    llm.generate(tiny.as_prompts(rows), tiny.greedy(1))
    outputs = llm.generate(tiny.as_prompts(rows), tiny.greedy(60, n=2, prompt_logprobs=0))
    for row, output in zip(rows, outputs, strict=True):
        expected = tiny.stock_logprobs(model, row)
        assert output.prompt_logprobs[0] is None
        actual = [found[token].logprob for token, found in zip(row[1:], output.prompt_logprobs[1:], strict=True)]
        assert actual == pytest.approx([expected[place, token].item() for place, token in enumerate(row[1:])], abs=2e-4)
    assert bool(llm.stats().preemptions) == bool(options)


def test_chat_uses_the_template_with_one_bos(llm):
    expected = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert expected.count(tiny.BOS) == TOKENIZER.encode("plain").count(tiny.BOS) == 1
    assert [output.prompt_token_ids for output in llm.chat(CHAT) + llm.chat([CHAT, CHAT])] == [expected] * 3
    assert llm.chat(CHAT, chat_template_kwargs={"mood": " (glad)"})[0].prompt.endswith(
        "{{ there }}</s>assistant (glad):"
    )


def test_all_entry_points_give_the_same_answer(llm):
    params = SamplingParams(n=2, seed=1, max_tokens=50, stop=["e", "分"], logprobs=1, prompt_logprobs=0)
    (whole,) = llm.chat(CHAT, params)
    prompt = {"prompt_token_ids": whole.prompt_token_ids}

    async def twins():
        return (
            await llm.agenerate(prompt, params),
            await llm.achat(CHAT, params),
            [d async for d in llm.astream(prompt, params)],
        )

    generated, chatted, streamed = asyncio.run(twins())
    for (output,) in (llm.generate(prompt, params), generated, chatted):
        assert [(a.text, a.token_ids) for a in output.outputs] == [(a.text, a.token_ids) for a in whole.outputs]
    for deltas in (streamed, list(llm.stream(CHAT, params))):
        assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
        assert sum(delta.prompt_logprobs is not None for delta in deltas) == 1
        for answer in whole.outputs:
            own = [delta.outputs[0] for delta in deltas if delta.outputs[0].index == answer.index]
            assert "".join(part.text for part in own) == answer.text
            assert [token for part in own for token in part.token_ids] == answer.token_ids
            assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [answer.finish_reason]


def assert_was_cancelled(llm):
    tiny.eventually(lambda: llm.stats().running == llm.stats().pages_in_use == 0)
    assert 0 < llm.stats().generated_tokens < 900


def test_closing_a_stream_cancels_it(llm):
    stream = llm.stream(PROMPTS[0], tiny.greedy(900))
    next(stream)
    stream.close()
    assert_was_cancelled(llm)


def test_cancelling_a_task_cancels_its_request(llm):
    async def main():
        task = asyncio.create_task(llm.agenerate(PROMPTS[0], tiny.greedy(900)))
        while not llm.stats().steps:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert_was_cancelled(llm)


def test_coroutines_share_steps_while_the_loop_keeps_ticking(llm):
    async def main(held):
        calls = asyncio.gather(*(llm.agenerate(f"Question {number}", tiny.greedy(5)) for number in range(40)))
        while held.submitted < 40:
            await asyncio.sleep(0.001)
        held.opened.set()
        await calls

    with gate() as held:
        asyncio.run(main(held))
    assert llm.stats().peak_running == 40


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "prompt 1 is empty"),
        ({"prompt_token_ids": []}, "prompt 1 is empty"),
        ({"prompt_token_ids": [5, 2**70]}, "prompt 1 holds token id 1180591620717411303424"),
        ({"prompt_token_ids": [[5]]}, "prompt_token_ids of prompt 1"),
        ("x" * 2000, "prompt 1 has 2,001 tokens, but max_model_len is 1,024"),
        ("\ud800", "prompt 1 is not valid Unicode"),
        (None, "prompt 1 must be a string"),
        ({"role": "user"}, "prompt 1 must be a string"),
    ],
    ids=range(8),
)
def test_a_bad_prompt_is_refused_by_its_index_and_harms_no_other(llm, prompt, message):
    prompts = [PROMPTS[0], prompt, PROMPTS[1]]
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate(prompts)
    assert llm.stats().steps == 0

    good, bad, also_good = llm.generate(prompts, return_exceptions=True)
    assert isinstance(bad, InvalidRequestError)
    assert answers([good, also_good]) == answers(llm.generate(PROMPTS[:2]))


def test_other_mistakes_are_named(llm, model):
    edited = SamplingParams()
    edited.top_p = 7
    for call, message in [
        (lambda: llm.generate(PROMPTS, [SamplingParams()]), "3 prompts but 1 sampling_params"),
        (lambda: llm.generate(PROMPTS, {"temperature": 0}), "sampling_params must be"),
        (lambda: llm.generate(PROMPTS, edited), "top_p"),
        (lambda: llm.generate(PROMPTS, SamplingParams(stop_token_ids=[999])), "stop_token_ids.*999"),
        (lambda: llm.generate(PROMPTS, SamplingParams(bad_words=["\ud800"])), "bad_words is not valid Unicode"),
        (lambda: llm.chat("Hi"), "list of one or more messages"),
        (lambda: llm.chat([[]]), "list of one or more messages"),
        (lambda: LLM(model).generate("Hi"), "needs a tokenizer"),
        (lambda: LLM(model, dtype="float16"), "never changed"),
        (lambda: LLM("no/download", dtype="int8"), "dtype must be"),
        (lambda: LLM("no/download", swap=4), "no option swap"),
        (lambda: LLM(model, kv_cache_memory_bytes=100), "one page .*8,192.*kv_cache_memory_bytes"),
        (lambda: LLM(tiny.model("gpt2"), max_model_len=5000), "only 1,024 positions"),
        (lambda: LLM(torch.nn.Linear(2, 2)), "model must be"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            call()
    assert first(llm, tiny.greedy(2)).finish_reason == "length"


def test_close_ends_its_own_calls_and_nobody_elses(llm, model):
    other = LLM(model, TOKENIZER)
    with gate() as held, ThreadPoolExecutor(2) as threads:
        mine, theirs = (threads.submit(each.generate, PROMPTS[0], tiny.greedy(9)) for each in (llm, other))
        tiny.eventually(lambda: held.submitted == 2)
        llm.close()
        held.opened.set()
    assert isinstance(mine.exception(), EngineError)
    assert answers(theirs.result()) == answers(other.generate(PROMPTS[0], tiny.greedy(9)))
    with pytest.raises(EngineError, match="closed"):
        llm.generate("Hi")


def test_close_ends_a_call_that_has_not_reached_the_engine(llm, monkeypatch):
    stream, encode, encoded = llm.stream("Hi"), encoder.encode_prompt, []

    def closing(*arguments):
        encoded.append(encode(*arguments))
        llm.close()
        return encoded[-1]

    monkeypatch.setattr(encoder, "encode_prompt", closing)
    for call in (lambda: llm.generate(PROMPTS), lambda: next(stream)):
        with pytest.raises(EngineError, match="closed"):
            call()
    assert len(encoded) == 1
    assert llm.stats().steps == 0


def test_a_cancelled_task_encodes_no_more_prompts(llm, monkeypatch):
    encode, encoded = encoder.encode_prompt, []

    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.create_task(llm.agenerate(PROMPTS))

        def cancelling(*arguments):
            encoded.append(encode(*arguments))
            loop.call_soon_threadsafe(task.cancel)
            tiny.eventually(task.done)
            return encoded[-1]

        monkeypatch.setattr(encoder, "encode_prompt", cancelling)
        await asyncio.wait([task])

    asyncio.run(main())
    assert len(encoded) == 1


def test_llm_and_generate_share_one_engine(llm, model):
    (row,) = tiny.prompts(40)
    model.generate(**tiny.padded([row]), max_new_tokens=2, backend="paged")
    assert llm.generate({"prompt_token_ids": row})[0].num_cached_tokens == 32
    assert llm.stats() == pagedllm.stats(model)


def test_a_long_batch_shows_progress(llm, capsys, monkeypatch):
    llm.generate(PROMPTS[0])
    monkeypatch.setattr(batch, "_PROGRESS_AFTER_SECONDS", 0)
    llm.generate(PROMPTS, use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate(PROMPTS)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["anywhere", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_folder_loads(model, tmp_path, device):
    model.save_pretrained(tmp_path)
    with pytest.raises(InvalidRequestError, match=r"no tokenizer"):
        LLM(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    with LLM(tmp_path, gpu_memory_utilization=0.2) as llm:
        assert (llm.stats().kv_bytes > 2**28) == torch.cuda.is_available()
        assert first(llm, tiny.greedy(9)).token_ids == tiny.solo(model, TOKENIZER.encode(PROMPTS[0]), 9)


def test_vllms_other_forms_of_input(llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]}]
    (chatted,), (generated,) = llm.chat(parts), llm.generate({"prompt": "Hi"})
    assert (chatted.prompt, generated.prompt) == ("<s>user: Hi\nthere</s>assistant:", "Hi")
    assert chatted.request_id != generated.request_id
    with pytest.raises(InvalidRequestError, match="the model reads only text"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": "cat.png"}]}])
    with pytest.raises(InvalidRequestError, match="empty"):
        llm.stream("")


def test_another_threads_truncation_does_not_cut_a_prompt(model):
    tokenizer = tiny.tokenizer()
    reset, races = tokenizer.set_truncation_and_padding, [True]

    def reset_then_lose_the_race(**settings):
        reset(**settings)
        if races and races.pop():
            tokenizer.backend_tokenizer.enable_truncation(20)

    tokenizer.set_truncation_and_padding = reset_then_lose_the_race
    assert len(LLM(model, tokenizer).generate("x" * 100)[0].prompt_token_ids) == 101
    assert not races


def test_async_calls_follow_the_callers_autocast(llm):
    def score(outputs):
        return outputs[0].outputs[0].cumulative_logprob

    call = (PROMPTS[0], tiny.greedy(9, logprobs=0))
    exact = score(llm.generate(*call))
    with torch.autocast("cpu", torch.bfloat16):
        assert score(asyncio.run(llm.agenerate(*call))) == pytest.approx(score(llm.generate(*call)), abs=1e-4) != exact


def test_reset_prefix_cache_empties_the_pool_and_the_host_tier(model):
    llm = LLM(model, kv_cache_memory_bytes=4 * tiny.PAGE_BYTES, cpu_offload_kv_bytes=2**20)
    rows = tiny.prompts(40, 40, 40)
    before = [llm.generate(row, tiny.greedy(4)) for row in rows]
    assert llm.stats().host_pages > 0 < llm.stats().pages_cached

    assert llm.reset_prefix_cache()
    assert llm.stats().host_pages == llm.stats().pages_cached == 0
    for row, outputs in zip(rows, before, strict=True):
        (output,) = llm.generate(row, tiny.greedy(4))
        assert (output.num_cached_tokens, answers([output])) == (0, answers(outputs))


def test_reset_prefix_cache_does_not_harm_a_call_in_progress(llm, model):
    (row,) = tiny.prompts(40)
    stream = llm.stream(row, tiny.greedy(200))
    tokens = next(stream).outputs[0].token_ids
    llm.reset_prefix_cache()
    tokens += [token for delta in stream for token in delta.outputs[0].token_ids]
    assert tokens[:60] == tiny.solo(model, row, 60)
    assert llm.stats().pages_cached == 0
