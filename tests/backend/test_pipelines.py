import pytest
import torch
from transformers import TextGenerationPipeline, pipeline, set_seed

import pagedllm
import tiny
from gate import gate
from pagedllm import InvalidRequestError

TEXTS = [f"Question {number}: " + "why " * number for number in range(12)]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
GREEDY = {"do_sample": False, "max_new_tokens": 12}


@pytest.fixture
def pipe():
    model = tiny.model(eos_token_id=list(range(3, 12)))
    return pipeline("text-generation", model=model, tokenizer=tiny.tokenizer(), device="cpu")


def dataset():
    from transformers.pipelines.pt_utils import KeyDataset

    return KeyDataset(pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS}), "text")


@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [
        (lambda: TEXTS, {}),
        (lambda: CHATS, {}),
        (dataset, {}),
        (lambda: TEXTS, {"batch_size": 5, "return_tensors": True}),
    ],
    ids=["list", "chats", "dataset", "batches"],
)
def test_a_list_or_dataset_is_continuously_batched_and_in_order(pipe, inputs, arguments, request):
    expected = list(pipe(inputs(), **GREEDY, **arguments))
    pagedllm.enable(pipe.model, enable_prefix_caching=False)
    calls = 3 if arguments else 12
    with gate() as held, tiny.meanwhile(lambda: tiny.eventually(lambda: held.submitted == calls), held.opened.set):
        assert list(pipe(inputs(), **GREEDY, **arguments)) == expected
    assert (held.submitted, pagedllm.stats(pipe.model).peak_running >= 11) == (calls, True)


@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [
        (lambda: TEXTS[3], {}),
        (lambda: CHATS[3], {}),
        (lambda: (text for text in TEXTS[:3]), {}),
        (lambda: TEXTS[:3], {"num_beams": 2}),
        (lambda: TEXTS[:3], {"return_dict_in_generate": True}),
        (lambda: ["", "a"], {}),
    ],
    ids=["string", "chat", "generator", "beams", "dict", "empty"],
)
def test_other_calls_run_paged_too(pipe, inputs, arguments):
    assert list(pipe(inputs(), **GREEDY, **arguments, backend="paged")) == list(pipe(inputs(), **GREEDY, **arguments))
    assert pagedllm.stats(pipe.model).steps > 0


def test_set_seed_gives_the_answers_that_one_batch_at_a_time_would_get(pipe):
    pagedllm.enable(pipe.model)
    set_seed(0)
    together = pipe(TEXTS, do_sample=True, max_new_tokens=12)
    set_seed(0)
    assert together == list(pipe((text for text in TEXTS), do_sample=True, max_new_tokens=12))
    assert together != pipe(TEXTS, do_sample=True, max_new_tokens=12)


def test_a_prompt_that_falls_back_keeps_its_place(pipe):
    texts = [TEXTS[0], TEXTS[11], TEXTS[1]]
    expected = pipe(texts, **GREEDY)
    pagedllm.enable(pipe.model, max_model_len=40)
    with pytest.warns(UserWarning, match="max_model_len"):
        assert pipe(texts, **GREEDY) == expected
    assert pagedllm.stats(pipe.model).prompt_tokens == sum(len(pipe.tokenizer.encode(text)) for text in TEXTS[:2])


class Texts(torch.utils.data.Dataset):
    def __init__(self, texts):
        self.texts, self.read = texts, 0

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        self.read += 1
        return self.texts[index]


@pytest.mark.parametrize(
    ("bad", "error"), [(None, TypeError), ("x" * 2000, InvalidRequestError)], ids=["item", "prompt"]
)
def test_an_error_comes_in_its_turn(pipe, bad, error):
    results = iter(pipe(Texts([*TEXTS[:2], bad, TEXTS[2]]), **GREEDY, backend="paged"))
    assert [next(results), next(results)] == pipe(TEXTS[:2], **GREEDY)
    with pytest.raises(error):
        next(results)


def test_only_so_much_is_read_ahead_and_an_abandoned_iterator_cancels_it(pipe):
    pagedllm.enable(pipe.model, max_num_seqs=2)
    texts = Texts(TEXTS * 100)
    results = iter(pipe(texts, do_sample=False, min_new_tokens=300, max_new_tokens=300))
    next(results)
    assert 2 < texts.read <= 8
    del results
    tiny.eventually(lambda: pagedllm.stats(pipe.model).running == pagedllm.stats(pipe.model).waiting == 0)
    assert pagedllm.stats(pipe.model).generated_tokens < 300 * texts.read


def test_a_subclass_runs_its_forward_once_for_each_prompt(pipe):
    class Counting(TextGenerationPipeline):
        calls = 0

        def _forward(self, *args, **kwargs):
            self.calls += 1
            return super()._forward(*args, **kwargs)

    counting = Counting(model=pagedllm.enable(pipe.model), tokenizer=pipe.tokenizer, device="cpu")
    counting(TEXTS[:3], **GREEDY)
    assert counting.calls == 3


def test_a_wrapped_generate_is_called_once_for_each_prompt(pipe):
    calls, inner = [], pagedllm.enable(pipe.model).generate
    pipe.model.generate = lambda **arguments: calls.append(1) or inner(**arguments)
    pipe(TEXTS[:3], **GREEDY)
    assert len(calls) == 3
    assert pagedllm.stats(pipe.model).steps > 0
