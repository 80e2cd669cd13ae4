"""Answers of a model that picks any token that its grammar allows, without running a model."""

import functools

import numpy as np

import tiny
from pagedllm import StructuredOutputsParams
from pagedllm.text.grammars.grammar import Grammars, structure_grammar

tokenizer = functools.cache(tiny.tokenizer)


def starter(vocabulary=None, **structure):
    """A function that makes a fresh matcher."""
    vocabulary = vocabulary or tokenizer()
    grammars = Grammars(vocabulary, len(vocabulary), frozenset({tiny.EOS}))
    return grammars.starter("it", structure_grammar("it", StructuredOutputsParams(**structure)))


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.allowed(), np.uint8), bitorder="little"))


def answers(schema, count, seed=0, longest=400):
    """The finished ones among `count` answers. Each has its own favourite tokens, which takes it to extremes."""
    start, random, found = starter(json=schema), np.random.default_rng(seed), []
    closing, edges = (tokenizer().encode(text, add_special_tokens=False) for text in ('"]},', "09-. "))
    for _ in range(count):
        weights = np.exp(random.normal(size=len(tokenizer())) * random.choice([0, 3]))
        weights[random.choice(edges)] *= random.choice([1, 300])
        matcher, tokens = start(), []
        while len(tokens) < longest:
            choices = allowed(matcher)
            weights[closing] *= 1.1
            sums = weights[choices].cumsum()
            tokens.append(int(choices[sums.searchsorted(random.random() * sums[-1])]))
            if matcher.advance(tokens[-1]):
                found.append(tokenizer().decode(tokens, skip_special_tokens=True))
                break
    return found


def can_write(text, vocabulary=None, **structure):
    return accepts(starter(vocabulary, **structure)(), text, vocabulary)


def accepts(matcher, text, vocabulary=None):
    """Whether `text`, in the tokens that it encodes to, is a whole answer."""
    for token in [*(vocabulary or tokenizer()).encode(text, add_special_tokens=False), tiny.EOS]:
        if token not in allowed(matcher):
            return False
        matcher.advance(token)
    return True
