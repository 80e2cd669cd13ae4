"""The Ray stage on a real local instance. tests/test_ray.py runs this in a process that is cut off from the network."""

import os
import runpy
import signal
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch

import pagedllm.ray
import tiny
from pagedllm import LLM, SamplingParams
from pagedllm.text.prompts import Text

folder = Path(sys.argv[1])
ROWS = 600
tiny.model().save_pretrained(folder / "model")
tiny.tokenizer().save_pretrained(folder / "model")
prompts = [f"第{number}个 {{question}}" + "?" * (number % 7) for number in range(ROWS)]
prompts[7], prompts[31] = None, "x" * 2000
(folder / "in").mkdir()
pq.write_table(pa.table({"id": range(ROWS), "prompt": prompts}), folder / "in" / "prompts.parquet")


class Mortal(pagedllm.ray._Replica):
    """Dies once, in the middle of the job, and notes how many blocks its engine has had at once."""

    blocks, most = 0, 0

    def __call__(self, block):
        self.blocks += 1
        self.most = max(self.most, self.blocks)
        result = super().__call__(block)
        self.blocks -= 1
        if 300 in block["id"].to_pylist() and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        result = result.append_column("threads", pa.array([torch.get_num_threads()] * len(block)))
        return result.append_column("peak", pa.array([self.most] * len(block)))


pagedllm.ray._Replica = Mortal
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=200 * 2**20, _node_ip_address="127.0.0.1")
sys.argv[1:] = [str(folder / name) for name in ("in", "out", "model")]
runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray" / "parquet.py"))
ray.shutdown()

rows = sorted(pq.read_table(folder / "out").to_pylist(), key=lambda row: row["id"])
expected = LLM(folder / "model").generate(
    [Text(prompt) for prompt in prompts], SamplingParams(temperature=0, max_tokens=64), return_exceptions=True
)
assert (folder / "died").exists()
assert [(row["id"], row["prompt"]) for row in rows] == list(enumerate(prompts))
assert [row["generated_text"] for row in rows] == [
    None if isinstance(output, Exception) else output.outputs[0].text for output in expected
]
assert [row["id"] for row in rows if row["error"]] == [7, 31]
assert "max_model_len" in rows[31]["error"]
assert max(row["peak"] for row in rows) > 1
assert {row["threads"] for row in rows} == {2}
print("all rows are there once")
