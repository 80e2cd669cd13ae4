"""Holds a tiny random model of every causal-LM and image-text type to stock's solo runs. `scripts/sweep` runs this."""

import argparse
import collections
import copy
import dataclasses
import inspect
import re
import sys
import traceback
import warnings
from pathlib import Path

import torch
import transformers

import architectures
import image_sweep
import pagedllm
import pictures
import tiny
from pagedllm import LLM, UnsupportedError
from pagedllm.engine.lifecycle import registry

MATCHES, REFUSED, UNBUILT, WRONG, CRASHED = VERDICTS = "matches", "refused", "could not be built", "WRONG", "CRASHED"
WHOLE, BUT_MIXERS, IN_PART, NOT = FUSIONS = "fused", "fused but for its mixers", "fused in part", "not fused"
IMAGES = "+images"
TABLE = Path(__file__).parents[2] / "docs" / "architectures.md"

_TOLERANCE = 2e-4
_NEW_TOKENS = 10
# Shorter than a convolution; crossing every threshold while decoding; far past them; two that share two pages.
_PROMPTS = tiny.prompts(2, architectures.REACH - 2, 67) + tiny.prompts(3, 14, shared=35, seed=1)
_OPTIONS = {"max_num_batched_tokens": 19, "max_num_seqs": 8, "max_model_len": 96, "block_size": 16}


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    verdict: str
    detail: str = ""
    fusion: str = ""
    left: str = ""  # to torch

    def __str__(self):
        fusion = f", {self.fusion}" * bool(self.fusion) + f" ({self.left})" * bool(self.left)
        return f"{self.name:<28} {self.verdict}{fusion}{': ' * bool(self.detail)}{self.detail}"


class MismatchError(Exception):
    pass


class Stock:
    """Stock's log-probabilities for one prompt on its own."""

    def __init__(self, model, notes=None):
        self._model = copy.deepcopy(model)
        self._answers = {}
        self.notes = set() if notes is None else notes
        rope = str(getattr(model.config.get_text_config(decoder=True), "rope_parameters", None))
        self._by_length = "dynamic" in rope or "longrope" in rope

    def forward(self, tokens):
        inputs = {"input_ids": torch.tensor([tokens])}
        # As `generate` does. Left to itself, RoBERTa would count from its padding token.
        if "position_ids" in inspect.signature(self._model.forward).parameters:
            inputs["position_ids"] = torch.arange(len(tokens))[None]
        with torch.no_grad():
            return self._fresh()(**inputs, use_cache=False).logits[0].log_softmax(-1)

    def decode(self, prompt, answer):
        """`[answer, vocab]`. Stock is led along `answer`, so that a near tie cannot part the two."""
        key = (tuple(prompt), tuple(answer))
        if key not in self._answers:
            self._answers[key] = self._decode(prompt, answer)
        return self._answers[key]

    def _decode(self, prompt, answer):
        if not self._by_length:
            uncached = self.forward(prompt + answer[:-1])[len(prompt) - 1 :]
        elif self._model.config.model_type.startswith("phi"):  # it starts again at the threshold
            uncached = torch.stack([self.forward(prompt + answer[:count])[-1] for count in range(len(answer))])
        else:
            # Cached keys keep the frequencies that they were made with, so no one forward pass gives these.
            return self._generate(prompt, answer)
        try:
            cached = self._generate(prompt, answer)
        except Exception as error:
            self.notes.add(f"stock's generate fails with {type(error).__name__}")
            return uncached
        if not _distance(cached, uncached) <= _TOLERANCE:
            self.notes.add("stock's generate disagrees with its forward")
            return uncached
        return cached

    def _generate(self, prompt, answer):
        output = self._fresh().generate(
            **tiny.padded([prompt]),
            max_new_tokens=len(answer),
            do_sample=False,
            prefix_allowed_tokens_fn=lambda _, so_far: [answer[len(so_far) - len(prompt)]],
            output_logits=True,
            return_dict_in_generate=True,
            backend="transformers",
        )
        return torch.cat(output.logits).log_softmax(-1)

    def _fresh(self):
        # Dynamic RoPE remembers the longest text that it has seen.
        return copy.deepcopy(self._model) if self._by_length else self._model


def names():
    return [*architectures.names(), *(name + IMAGES for name in pictures.names())]


def run(name, **changes):
    """The verdict on one of `names()`."""
    notes = set()
    try:
        if name.endswith(IMAGES):
            model, expected = image_sweep.prepare(name.removesuffix(IMAGES))
        else:
            model, expected = architectures.build(name, **changes), None
    except Exception as error:
        return Result(name, UNBUILT, _summary(error))
    try:
        fusion = _fusion(_compare(model, Stock(model, notes))) if expected is None else _compare_images(model, expected)
    except UnsupportedError as error:
        return Result(name, REFUSED, _cause(error))
    except MismatchError as error:
        return Result(name, WRONG, "; ".join([str(error), *sorted(notes)]))
    except Exception as error:
        place = traceback.extract_tb((error.__cause__ or error).__traceback__ or error.__traceback__)[-1]
        return Result(name, CRASHED, f"{_summary(error)} ({Path(place.filename).name}:{place.lineno})")
    finally:
        pagedllm.disable(model)
    return Result(name, MATCHES, "; ".join(sorted(notes)), *fusion)


def _fusion(paged):
    report, mixers = paged.report, {mixer.name for mixer in paged.mixers}
    if failed := [choice.reason for choice in paged.choices if choice.failed]:
        raise MismatchError(f"the kernels failed their trial: {failed[0]}")
    left = [why for name, why in report.in_torch.items() if name not in mixers] + list(report.unfused.values())
    kind = NOT if not paged.fused else IN_PART if left else BUT_MIXERS if report.in_torch else WHOLE
    return kind, "; ".join(dict.fromkeys(left))


def _compare(model, stock):
    """Returns the model as the engine ran it."""
    with LLM(model, **_OPTIONS) as llm:
        # A request for its prompt's logprobs reuses no prefix, so the second round does without them.
        for stage, prompt_logprobs in (("decode", tiny.VOCAB), ("decode with prefix reuse", None)):
            params = tiny.greedy(_NEW_TOKENS, logprobs=tiny.VOCAB, prompt_logprobs=prompt_logprobs)
            outputs = llm.generate(tiny.as_prompts(_PROMPTS), params, use_tqdm=False)
            for prompt, output in zip(_PROMPTS, outputs, strict=True):
                if prompt_logprobs:
                    _expect("prefill", prompt, tiny.table(output.prompt_logprobs[1:]), stock.forward(prompt)[:-1])
                answer = output.outputs[0]
                _expect(stage, prompt, tiny.table(answer.logprobs), stock.decode(prompt, answer.token_ids))
                _expect_greedy(stage, prompt, answer.token_ids, stock)
        steps = llm.stats().steps
        sequences = model.generate(
            **tiny.padded(_PROMPTS), max_new_tokens=_NEW_TOKENS, do_sample=False, backend="paged"
        )
        try:
            for prompt, answer in zip(_PROMPTS, sequences[:, max(map(len, _PROMPTS)) :].tolist(), strict=True):
                _expect_greedy("generate", prompt, answer, stock)
        except MismatchError:
            # Whisper's positions count the padding, and then stock's own answer to the same call is as good.
            if not torch.equal(sequences, model.generate(**tiny.padded(_PROMPTS), max_new_tokens=_NEW_TOKENS)):
                raise
        stats = llm.stats()
        if stats.steps == steps or stats.peak_running < 2 or stats.pages_in_use:
            raise MismatchError(f"the engine did not batch the prompts and let go of their pages: {stats}")
        return registry.attachment(model).engine(model).model


def _compare_images(model, expected):
    for rows in image_sweep.calls():
        for place, actual in enumerate(image_sweep.logits(model, rows, "paged")):
            if (distance := _distance(actual, expected[rows[place]])) <= _TOLERANCE:
                continue
            # HunYuan numbers the images of a whole batch, and then stock's own answer to the same call is as good.
            if not _distance(actual, image_sweep.logits(model, rows, "transformers")[place]) <= _TOLERANCE:
                raise MismatchError(f"row {rows[place]} in a batch of {len(rows)} is {distance:.2g} off")
    if (stats := pagedllm.stats(model)).peak_running < 2 or stats.pages_in_use:
        raise MismatchError(f"the engine did not batch the prompts and let go of their pages: {stats}")
    return ()


def _distance(actual, expected):
    # Some models mask tokens out, with minus infinity or nearly.
    return (actual.clamp(min=-1e4) - expected[:, : tiny.VOCAB].clamp(min=-1e4)).abs().amax()


def _expect(stage, prompt, actual, expected):
    if not (distance := _distance(actual, expected)) <= _TOLERANCE:
        first = next(row for row in range(len(actual)) if not _distance(actual[[row]], expected[[row]]) <= _TOLERANCE)
        raise MismatchError(f"{stage} of the {len(prompt)}-token prompt is {distance:.2g} off, from row {first} on")


def _expect_greedy(stage, prompt, answer, stock):
    expected = stock.decode(prompt, answer)
    behind = expected.amax(-1) - expected[range(len(answer)), answer]
    if len(answer) != _NEW_TOKENS or not behind.max() <= _TOLERANCE:
        raise MismatchError(f"{stage} of the {len(prompt)}-token prompt gives other tokens than stock")


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _cause(error):
    """The refusal's first sentence, without what differs between models that share the cause."""
    cause = (
        re.sub(
            r"^pagedllm cannot (run this \w+|give this model images or other media): ", "", " ".join(str(error).split())
        )
        .split(". ")[0]
        .rstrip(".")
    )
    cause = re.sub(r"^only \d+ calls from its \d+ layers", "not all its layers", cause)
    cause = re.sub(r"were \S+ off stock's", "were not stock's", cause)
    return re.sub(r"^(a trial run failed) with .*", r"\1", cause)


def _counts(results):
    counts = collections.Counter(result.verdict for result in results)
    counts.update(result.fusion for result in results)
    return ", ".join(f"{verdict}: {counts[verdict]}" for verdict in VERDICTS + FUSIONS if counts[verdict])


def _totals(results):
    groups = {"types": [], "variants": [], "image-text types": []}
    for result in results:
        groups["image-text types" if IMAGES in result.name else "variants" if ":" in result.name else "types"].append(
            result
        )
    return [f"{len(group)} {kind} ({_counts(group)})" for kind, group in groups.items() if group]


def document(results):
    texts, images = ([result for result in results if (IMAGES in result.name) == kind] for kind in (False, True))
    parts = [
        "# Architectures",
        "`scripts/sweep --write` makes this page. It builds a tiny random model of each causal-LM type, runs a packed\n"
        "batch on the CPU in float32, and compares the prefill and decode logits with stock's for each prompt alone.\n"
        "A name with a colon is a variant, with settings that the type's defaults leave out.",
        f"In transformers {transformers.__version__}:",
        "\n".join(f"- {total}" for total in _totals(results)),
        'For a refused type, `backend="paged"` and `LLM` raise `UnsupportedError`, and `"auto"` runs on stock.',
        "## Text",
        "A type that matches is [fused](models.md#layer-programs) if no op of its layers is left to torch.",
    ]
    for kind in FUSIONS:
        if group := [result for result in texts if result.fusion == kind]:
            table = [f"| `{result.name}` | {result.left} |" for result in group if result.left]
            text = "\n".join(["| Type | Left to torch |", "|---|---|", *table]) if table else _listed(group)
            parts += [f"### {kind.capitalize()}", text]
    if noted := [result for result in texts if result.verdict == MATCHES and result.detail]:
        why = "Stock's own `generate` fails on these, or differs from its forward pass"
        parts += ["### Compared with the forward pass", f"{why}: {_listed(noted)}."]
    parts += [
        *_others(texts),
        "## Images",
        "Each image-text type gets prompts with no picture, one and two, in one batch that is cut into chunks,\n"
        "and then again on its cached pages. A type that could not be built is untested: the sweep could not\n"
        "shrink its config, or make up its processor's output.",
        "### Match",
        _listed(result for result in images if result.verdict == MATCHES),
        *_others(images),
    ]
    return "\n\n".join(parts) + "\n"


def _listed(group):
    return ", ".join(f"`{result.name.removesuffix(IMAGES)}`" for result in group)


def _others(results):
    """The sections on those that do not match."""
    causes = collections.defaultdict(list)
    for result in results:
        if result.verdict == REFUSED:
            causes[result.detail].append(result)
    rows = [
        f"| {re.sub(r'^(?!backend=).', lambda first: first[0].upper(), cause)} | {_listed(group)} |"
        for cause, group in sorted(causes.items(), key=lambda item: -len(item[1]))
    ]
    parts = ["### Refused", "\n".join(["| Cause | Types |", "|---|---|", *rows])]
    for verdict in (UNBUILT, WRONG, CRASHED):
        if group := [result for result in results if result.verdict == verdict]:
            parts += [f"### {verdict.capitalize()}", _listed(group)]
    return parts


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="scripts/sweep", description="Compare tiny random models with stock.")
    parser.add_argument(
        "types", nargs="*", metavar="TYPE", help="such as llama, llama:dynamic or llava+images; by default, all"
    )
    parser.add_argument("--write", action="store_true", help="regenerate docs/architectures.md")
    options = parser.parse_args(arguments)
    if unknown := set(options.types) - set(names()):
        parser.error(f"transformers {transformers.__version__} has no {', '.join(sorted(unknown))}")
    if options.write and options.types:
        parser.error("--write takes no types, as the page lists them all")
    results = []
    for name in options.types or names():
        results.append(run(name))
        print(results[-1], flush=True)
    print(*_totals(results), sep="\n")
    if options.write:
        TABLE.write_text(document(results))
    return int(any(result.verdict in (WRONG, CRASHED) for result in results))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    sys.exit(main())
