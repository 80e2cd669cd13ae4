"""Existing transformers code, with one argument added."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pagedllm

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
inputs = tokenizer(["The capital of France is", "One, two, three,"], return_tensors="pt", padding=True).to(device)

output = model.generate(**inputs, max_new_tokens=16, backend="paged")

print(*tokenizer.batch_decode(output, skip_special_tokens=True), sep="\n")
print("Same as stock:", torch.equal(output, model.generate(**inputs, max_new_tokens=16)))
print(pagedllm.stats(model))
