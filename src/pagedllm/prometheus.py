"""A model's `Stats` for Prometheus. It needs the `prometheus` extra."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import registry as prometheus_registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from pagedllm.checks import require
from pagedllm.engine.counters import BUCKETS
from pagedllm.engine.lifecycle import registry
from pagedllm.insides import loaded_model
from pagedllm.llm import LLM
from pagedllm.models.loading import unwrap

__all__ = ["Collector"]

_GAUGES = {
    "running": "Requests in the batch.",
    "waiting": "Requests in the queue.",
    "pages_total": "Pages in the pool.",
    "pages_in_use": "Pages that live requests hold.",
    "pages_cached": "Pages that are kept only for their prefix.",
    "kv_bytes": "The pool's size.",
    "host_pages": "Pages in the host tier.",
    "host_kv_bytes": "The size of the pages in the host tier.",
}
_COUNTERS = {
    "steps": "Forward passes.",
    "prompt_tokens": "Prompt tokens admitted.",
    "cached_tokens": "Prompt tokens that came from the prefix cache.",
    "generated_tokens": "Tokens drawn.",
    "preemptions": "Times that a request gave up its pages.",
    "draft_tokens": "Tokens that speculation guessed.",
    "accepted_tokens": "Guessed tokens that were right.",
    "offloaded_pages": "Pages copied to the host tier.",
    "reloaded_pages": "Pages copied back from the host tier.",
}
_HISTOGRAMS = {
    "queue_time_seconds": ("queueing", "From a request's making to its first step."),
    "time_to_first_token_seconds": ("first_tokens", "From a request's making to its first token."),
    "time_between_tokens_seconds": ("later_tokens", "For each later token, the mean of its answer."),
}


class Collector(prometheus_registry.Collector):
    """Register it with `prometheus_client.REGISTRY.register`.

    Args:
        models: Each `LLM` or loaded model, under the name that its metrics are to have as their `model` label.
    """

    def __init__(self, models: Mapping[str, Any]) -> None:
        require(isinstance(models, Mapping), "models", 'a dict, like {"chat": llm}', type(models))
        self._attachments = {
            name: registry.attachment(loaded_model(model) if isinstance(model, LLM) else unwrap(model))
            for name, model in models.items()
        }

    def collect(self) -> Iterator[Metric]:
        """The metrics as they are now."""
        stats = {model: held.stats() for model, held in self._attachments.items()}
        for kind, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, text in names.items():
                # Prometheus keeps the ending for counters.
                family = kind(f"pagedllm_{name.removesuffix('_total')}", text, labels=["model"])
                for model, each in stats.items():
                    family.add_metric([model], getattr(each, name))
                yield family
        for name, (source, text) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"pagedllm_{name}", text, labels=["model"])
            for model, held in self._attachments.items():
                durations = getattr(held.counters, source)
                buckets = zip([*map(str, BUCKETS), "+Inf"], itertools.accumulate(durations.counts), strict=True)
                histogram.add_metric([model], list(buckets), durations.total)
            yield histogram
