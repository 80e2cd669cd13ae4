from unittest import mock

import numpy as np
import pytest

import tiny
from pagedllm import LLM
from pagedllm.runner.sharing import GroupFinder


def groups(*rows, past=None):
    table = np.zeros((len(rows), 200), np.int32)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    past = np.array([16 * len(row) for row in rows] if past is None else past)
    found = GroupFinder(16).find(table, np.arange(len(rows)), past)
    return [(group.members.tolist(), group.pages) for group in found]


def pages(first, count):
    return list(range(first, first + count))


def test_a_short_common_opening_gives_way_to_longer_shared_documents():
    opening = pages(1, 8)
    first, second = opening + pages(100, 50), opening + pages(200, 40)
    assert groups([*first, 900], [*second, 901], [*first, 902], [*second, 903], [*opening, 904]) == [
        ([0, 2], 58),
        ([1, 3], 48),
    ]


def test_a_long_common_context_stays_one_group():
    context = pages(1, 60)
    assert groups(context + pages(100, 9), context + pages(100, 9), [*context, 7], [*context, 8]) == [
        ([0, 1, 2, 3], 60)
    ]


def test_only_pages_that_a_member_has_filled_count():
    assert groups(pages(1, 50), pages(1, 50), pages(1, 50), past=[800, 16 * 40 + 15, 0]) == [([0, 1], 40)]
    assert groups(pages(1, 9), pages(1, 9)) == []


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_requests_on_shared_contexts_give_stocks_logits(family, device):
    model = tiny.model(family, device)
    rows = [
        *tiny.prompts(1, 9, 30, 17, shared=200),
        *tiny.prompts(3, 5, 8, shared=300, seed=1),
        *tiny.prompts(150, seed=2),
    ]
    found, find = [], GroupFinder.find
    with mock.patch.object(GroupFinder, "find", lambda *given: found.append(find(*given)) or found[-1]):
        tiny.assert_logits_are_stocks(LLM(model), model, rows, 8)
    assert [(4, 12), (3, 18)] in [sorted(((len(g.members), g.pages) for g in step), reverse=True) for step in found]


def test_short_prompts_do_not_inherit_the_groups_of_an_earlier_call():
    model = tiny.model()
    llm = LLM(model, speculative_config=None)
    llm.generate(tiny.as_prompts(tiny.prompts(2, 3, 4, 5, shared=300)), tiny.greedy(4))
    tiny.assert_logits_are_stocks(llm, model, tiny.prompts(5, 9, 7, 3, seed=1), 4)
