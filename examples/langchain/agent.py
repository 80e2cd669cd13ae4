"""An agent that looks up its answer with a tool."""

from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.tools import tool

from langchain_pagedllm import ChatPagedLLM


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is 21 degrees and sunny in {city}."


@wrap_model_call
def look_up_then_answer(request, handler):
    """A model this small cannot judge when to call a tool. A larger one needs no middleware."""
    has_result = request.messages[-1].type == "tool"
    return handler(request.override(tool_choice="none" if has_result else "any"))


chat = ChatPagedLLM("HuggingFaceTB/SmolLM2-360M-Instruct", max_tokens=48)
agent = create_agent(chat, [get_weather], middleware=[look_up_then_answer])

for message in agent.invoke({"messages": ["What is the weather in Paris?"]})["messages"]:
    print(f"{message.type}:", getattr(message, "tool_calls", None) or message.text)
