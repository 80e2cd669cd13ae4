"""Run a workload on OpenVINO GenAI. This runs in its environment, and imports nothing of pagedllm."""

import hashlib
import importlib
import importlib.metadata
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_PAGE, _LOOKUP_TOKENS = 32, 7


def exported(name: str, dtype: str, cache: Path) -> Path:
    """The folder of the model's export, which is made once for each dtype and each state of its files."""
    source = Path(name)
    if not source.is_dir():
        source = Path(importlib.import_module("huggingface_hub").try_to_load_from_cache(name, "config.json")).parent
    files = [file for file in sorted(source.iterdir()) if file.name == "config.json" or file.suffix == ".safetensors"]
    state = [(str(file.resolve()), file.stat().st_mtime_ns) for file in files]
    versions = [importlib.metadata.version(package) for package in ("openvino", "optimum-intel")]
    folder = cache / hashlib.sha256(repr((state, dtype, versions)).encode()).hexdigest()[:16]
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Loaded here, since the exporter would keep a checkpoint's bf16 and compress large models.
        model = importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        export = importlib.import_module("optimum.exporters.openvino").export_from_model
        settings = {
            "task": "text-generation-with-past",
            "ov_config": importlib.import_module("optimum.intel").OVConfig(dtype="fp32"),  # converts no weight
            "patch_16bit_model": dtype != "float32",
        }
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            export(model, Path(scratch) / "model", **settings)
            (Path(scratch) / "model").rename(folder)
    return folder


def precision_properties(core: Any, dtype: str) -> dict[str, Any]:
    """Arithmetic and KV cache in `dtype`, if this CPU gives OpenVINO such arithmetic. Nothing is quantised."""
    arithmetic = cache = _TYPES[dtype]
    capability = {"f32": "FP32", "bf16": "BF16", "f16": "FP16"}[arithmetic]
    if capability not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        arithmetic, cache = "f32", "f16"  # beside fp32 arithmetic, it refuses a bf16 cache
    return {"INFERENCE_PRECISION_HINT": arithmetic, "KV_CACHE_PRECISION": cache, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def precision_used(core: Any, folder: Path, properties: dict[str, Any]) -> str:
    """Properties are only hints. A pipeline hides its compiled model, so this compiles one as it does, and looks."""
    model = core.read_model(folder / "openvino_model.xml")
    importlib.import_module("openvino._offline_transformations").paged_attention_transformation(model)
    compiled = core.compile_model(model, "CPU", properties)
    graph = compiled.get_runtime_model()
    linears = [op for op in graph.get_ops() if op.get_rt_info()["layerType"].astype(str) == "FullyConnected"]
    found = {
        "weights": [op.get_input_element_type(1) for op in linears],
        "arithmetic": [compiled.get_property("INFERENCE_PRECISION_HINT")],
        "cache": [port.element_type for port in compiled.inputs if "_cache." in port.any_name],
    }
    return ", ".join(
        f"{' and '.join(sorted({each.get_type_name() for each in types}))} {part}" for part, types in found.items()
    )


class Engine:
    def __init__(self, job: dict[str, Any]) -> None:
        self._openvino, self._genai = map(importlib.import_module, ("openvino", "openvino_genai"))
        self._looks_up, self._sent = job["speculative"], 0
        folder = exported(job["model"], job["dtype"], Path(job["cache"]))
        scheduler = self._genai.SchedulerConfig()
        scheduler.enable_prefix_caching = job["shared_tokens"] > 0
        # Room for everything, so that it never stops to grow its cache.
        lengths = zip(job["prompts"], job["answer_lengths"], strict=True)
        scheduler.num_kv_blocks = sum((len(prompt) + answer) // _PAGE + 2 for prompt, answer in lengths)
        core = self._openvino.Core()
        properties = {**precision_properties(core, job["dtype"]), "INFERENCE_NUM_THREADS": job["threads"]}
        self.precision = partial(precision_used, core, folder, dict(properties))
        if self._looks_up:
            properties["prompt_lookup"] = True
        self.pipeline = self._genai.ContinuousBatchingPipeline(str(folder), scheduler, "CPU", properties)

    def send(self, prompt: list[int], length: int) -> Any:
        config = self._genai.GenerationConfig(max_new_tokens=length, ignore_eos=True, do_sample=False)
        config.set_eos_token_id(0)  # it is ignored, but a model without one would be refused
        if self._looks_up:
            config.num_assistant_tokens, config.max_ngram_size = _LOOKUP_TOKENS, 3
        ids = importlib.import_module("numpy").array([prompt], dtype="int64")
        self._sent += 1
        return self.pipeline.add_request(self._sent, self._openvino.Tensor(ids), config)


def serve(engine: Engine, job: dict[str, Any]) -> dict[str, Any] | None:
    """`None` if it takes longer than the job's limit."""
    prompts, lengths = job["prompts"], job["answer_lengths"]
    due = job["arrivals"] or [0] * len(prompts)
    answers: list[list[int]] = [[] for _ in prompts]
    times: list[list[float]] = [[] for _ in prompts]
    start = time.perf_counter()
    for wave in job["waves"]:
        waiting = list(wave)
        handles: dict[Any, Any] = {}
        while waiting or engine.pipeline.has_non_finished_requests():
            if not engine.pipeline.has_non_finished_requests():
                time.sleep(max(0, start + due[waiting[0]] - time.perf_counter()))
            while waiting and start + due[waiting[0]] <= time.perf_counter():
                if job["primed"] and handles and not answers[wave[0]]:
                    break
                index = waiting.pop(0)
                handles[index] = engine.send(prompts[index], lengths[index])
            engine.pipeline.step()
            if (now := time.perf_counter() - start) > job["limit"]:
                return None
            for index, handle in handles.items():
                while handle.can_read():
                    for output in handle.read().values():
                        answers[index] += output.generated_ids
                        times[index] += [now] * len(output.generated_ids)
    return {"seconds": time.perf_counter() - start, "answers": answers, "token_times": job["arrivals"] and times}


def main(job: dict[str, Any]) -> dict[str, Any] | None:
    # If the package is installed after all, this makes its import fail, and OpenVINO's tools then send nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    engine = Engine(job)
    if serve(engine, {**job, **job["warm_up"]}) is None:
        return None
    result = serve(engine, job)
    setting = "prompt lookup" if job["speculative"] else ""
    return result and {**result, "setting": setting, "precision": engine.precision()}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
