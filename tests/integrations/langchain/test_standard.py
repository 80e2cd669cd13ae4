"""LangChain's own suites for chat models."""

import re

import pytest

pytest.importorskip("langchain_tests")

from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from langchain_pagedllm import ChatPagedLLM, PagedLLM

# They need pytest's plugins, and one of them a model.
pytestmark = pytest.mark.slow

# By a word of the test's name; the other tests ask only for some reply. Without a penalty, the 135M model
# repeats a phrase inside a JSON string until max_tokens.
SETTINGS = {
    "unicode": {"max_tokens": 100},
    "structured_output": {"max_tokens": 150, "frequency_penalty": 1.0},
    "tool_calling|tool_choice|as_tools": {"max_tokens": 100},
    "agent_loop": {"max_tokens": 40},
}


@pytest.fixture(scope="module", autouse=True)
def default_model():
    """While this holds the model, the suites' objects share it."""
    llm = PagedLLM(max_tokens=12)
    llm.get_num_tokens("")
    return llm


def test_the_default_model_answers_a_plain_question(default_model):
    assert "Paris" in default_model.invoke("What is the capital of France?")


class TestUnit(ChatModelUnitTests):
    chat_model_class = ChatPagedLLM

    @property
    def standard_chat_model_params(self):
        """Without api_key, timeout and max_retries: there is no server, so they are refused."""
        return {"temperature": 0, "max_tokens": 100, "stop": []}


class TestIntegration(ChatModelIntegrationTests):
    chat_model_class = ChatPagedLLM
    supports_anthropic_inputs = True
    supports_model_override = False

    @pytest.fixture(autouse=True)
    def _on_the_loaded_model(self, default_model, request):
        settings = next(
            (each for key, each in SETTINGS.items() if re.search(key, request.node.name)), {"max_tokens": 3}
        )
        self._params = {"llm": default_model, **settings}

    @pytest.mark.xfail(reason="Left to choose, the 135M model calls no tool.", raises=AssertionError, strict=True)
    def test_agent_loop(self, model):
        super().test_agent_loop(model)

    @pytest.mark.xfail(
        reason="The 135M model copies the tool's docstring into an argument until max_tokens. "
        "With a repetition penalty it ends, but garbles the Japanese name.",
        raises=AssertionError,
    )
    def test_unicode_tool_call_integration(self, model):
        super().test_unicode_tool_call_integration(model)

    @property
    def structured_output_kwargs(self):
        """Its jokes are the shortest. test_chat_model.py has the other methods."""
        return {"method": "json_mode"}

    @property
    def chat_model_params(self):
        return self._params

    @property
    def supported_usage_metadata_details(self):
        return {"invoke": ["cache_read_input"], "stream": ["cache_read_input"]}

    def invoke_with_cache_read_input(self, *, stream=False):
        chat = ChatPagedLLM(**self.chat_model_params)
        chat.invoke("Hello")
        reply = list(chat.stream("Hello"))[-1] if stream else chat.invoke("Hello")
        assert reply.usage_metadata["input_token_details"]["cache_read"] > 0
        return reply
