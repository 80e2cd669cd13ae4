"""An unchanged pipeline, continuously batched."""

from transformers import pipeline

import pagedllm

pipe = pipeline("text-generation", model="HuggingFaceTB/SmolLM2-135M-Instruct")
pagedllm.enable(pipe.model)

chats = [[{"role": "user", "content": f"What is the capital of {name}?"}] for name in ("France", "Japan", "Italy")]
for (result,) in pipe(chats, max_new_tokens=24, do_sample=False):
    print(result["generated_text"][-1]["content"])
print("Most requests in one step:", pagedllm.stats(pipe.model).peak_running)
