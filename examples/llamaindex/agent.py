"""An agent that looks something up with a tool."""

import asyncio
from typing import Literal

from llama_index.core.agent.workflow import FunctionAgent, ToolCallResult

from llama_index.llms.pagedllm import PagedLLM


def get_weather(city: Literal["Paris", "Oslo", "Cairo"]) -> str:
    """Get the weather in a city."""
    degrees = {"Paris": 18, "Oslo": 7, "Cairo": 31}[city]
    return f"It is {degrees} degrees in {city}."


async def main():
    # A model this small seldom calls a tool unprompted, so the first call is enforced.
    agent = FunctionAgent(tools=[get_weather], llm=PagedLLM(max_new_tokens=48), initial_tool_choice="get_weather")
    run = agent.run("What is the weather in Oslo?")
    async for event in run.stream_events():
        if isinstance(event, ToolCallResult):
            print(f"{event.tool_name}({event.tool_kwargs}) -> {event.tool_output}")
    print(await run)


asyncio.run(main())
