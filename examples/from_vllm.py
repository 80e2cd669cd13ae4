"""A script written for vLLM, with its import changed."""

from pagedllm import LLM, SamplingParams

llm = LLM(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype="float16",
    trust_remote_code=True,
    max_model_len=8192,
    max_num_seqs=256,
    gpu_memory_utilization=0.9,
    enable_chunked_prefill=True,
    disable_log_stats=True,
    seed=0,
)
for output in llm.generate(
    ["什么是分页注意力？", "Name three rivers."], SamplingParams(temperature=0.7, top_p=0.9, max_tokens=512)
):
    print(output.prompt, output.outputs[0].text)
