import pytest
import transformers

import tiny

pytest.importorskip("llama_index.core")

from llama_index.llms.pagedllm import PagedLLM


def test_a_pipelines_own_length_is_not_cut_to_a_quarter_of_the_window():
    settings = {"max_new_tokens": 300, "min_new_tokens": 300, "do_sample": False}
    llm = PagedLLM(
        pipeline=transformers.pipeline("text-generation", tiny.model(), tokenizer=tiny.tokenizer(), **settings)
    )
    llm.complete("Hi")
    assert llm.stats().generated_tokens == 300
