from unittest.mock import Mock

import pytest

import pagedllm
import tiny
from pagedllm import LLM, InvalidRequestError, UnsupportedError
from pagedllm.engine.lifecycle.parallel import WorkerAttachment

ROWS = tiny.prompts(30, 28)
CALL = {**tiny.padded(ROWS), "max_new_tokens": 40}


def answers(llm):
    return [each.outputs[0].token_ids for each in llm.generate(tiny.as_prompts(ROWS), tiny.greedy(40))]


@pytest.mark.parametrize("options", [{"kv_cache_dtype": "fp8"}, {"max_model_len": 36}], ids=str)
def test_an_option_that_changes_answers_changes_only_those_of_its_llm(options):
    model, alone = tiny.model(), answers(LLM(tiny.model(), **options))
    stock = [tiny.solo(model, row, 40) for row in ROWS]
    earlier, special, later = LLM(model), LLM(model, **options), LLM(model)
    assert alone != stock
    assert [answers(llm) for llm in (earlier, special, later, special)] == [stock, alone, stock, alone]
    tiny.assert_paged_is_stock(model, **CALL)
    special.close()
    tiny.assert_paged_is_stock(model, **CALL)


def test_an_llms_options_lie_over_those_of_enable_until_it_goes():
    model = pagedllm.enable(tiny.model(), max_model_len=100, max_num_seqs=3)
    layers = (llm := LLM(model, max_num_seqs=2))._attachment.options
    assert (llm.max_model_len, layers.current().max_num_seqs) == (100, 2)
    del llm
    assert layers.current().max_num_seqs == 3
    llm = LLM(model, max_model_len=50)
    pagedllm.enable(llm, max_model_len=60)
    assert llm.max_model_len == 60


def test_options_for_every_model_reach_an_llm_at_once():
    pagedllm.enable(max_model_len=70)
    try:
        assert (llm := LLM(tiny.model())).max_model_len == 70
    finally:
        pagedllm.disable()
    assert llm.max_model_len == 1024


def test_the_end_of_a_run_leaves_a_split_models_workers_alone(tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(WorkerAttachment, "engine", Mock())  # and so no workers
    monkeypatch.setattr(WorkerAttachment, "release", release := Mock())
    pagedllm.enable()
    try:
        llm = LLM(tmp_path, tiny.tokenizer(), tensor_parallel_size=2)
    finally:
        pagedllm.disable()
    assert (llm.get_world_size(), release.called) == (2, False)


def test_a_refused_llm_leaves_no_trace():
    with LLM(plain := tiny.model("gpt2"), max_model_len=50), pytest.raises(InvalidRequestError, match="positions"):
        LLM(plain, max_model_len=5000)
    tiny.assert_paged_is_stock(plain, **CALL)
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda *_: None)
    with LLM(model, per_token_hooks=True), pytest.raises(UnsupportedError):
        LLM(model, per_token_hooks=False)
    with pytest.raises(UnsupportedError, match="a hook on lm_head"):
        model.generate(**CALL, backend="paged")


def test_an_empty_batch_has_no_results():
    llm = LLM(tiny.model(), tiny.tokenizer())
    assert llm.chat([]) == llm.generate([]) == []
