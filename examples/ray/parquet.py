"""Answer every prompt in a folder of Parquet files: python parquet.py INPUT OUTPUT [MODEL]"""

import sys

import ray

import pagedllm.ray
from pagedllm import SamplingParams

source, target, model = [*sys.argv[1:], "HuggingFaceTB/SmolLM2-135M-Instruct"][:3]

ray.init(ignore_reinit_error=True)
answers = pagedllm.ray.generate(
    ray.data.read_parquet(source),
    model,
    SamplingParams(temperature=0, max_tokens=64),
    column="prompt",
    replicas=1,  # one for each GPU of the cluster
)
answers.write_parquet(target)
