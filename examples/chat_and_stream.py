"""A streamed answer, then concurrent coroutines that share the engine's steps and a cached system prompt."""

import asyncio

from pagedllm import LLM, SamplingParams

params = SamplingParams(temperature=0, max_tokens=32)


def conversation(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


async def ask_all(llm):
    calls = (llm.achat(conversation(country), params) for country in ("Japan", "Italy", "Egypt"))
    for (output,) in await asyncio.gather(*calls):
        print(output.outputs[0].text, f"({output.num_cached_tokens} prompt tokens were cached)")


with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for delta in llm.stream(conversation("France"), params):
        print(delta.outputs[0].text, end="", flush=True)
    print()
    asyncio.run(ask_all(llm))
