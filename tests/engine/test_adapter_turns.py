"""Who gets a slot, when there are too few."""

from array import array
from functools import partial

import torch

from pagedllm.engine.requests.request import Request
from pagedllm.engine.requests.spec import AdapterChoice, Source, Spec
from pagedllm.engine.scheduling.adapter_turns import AdapterTurns
from pagedllm.models.adapters.checkpoint import Checkpoint
from pagedllm.models.adapters.places import Place
from pagedllm.models.adapters.slots import Room, Slots


def test_a_call_that_waits_for_a_slot_is_passed_only_by_itself_and_by_plain_requests():
    slots = Slots({"linear": Place(16, 16, torch.device("cpu"), False)}, Room(1, {"linear": 1}), 1, torch.float32)

    def request(key, call):
        choice = AdapterChoice(key, take=partial(slots.take, Checkpoint(key, {})) if key else None)
        made = Request(array("i", [1]), Spec(1, source=Source(adapter=choice)))
        made.call = call
        return made

    assert AdapterTurns([]).take(running := request(b"a", 0))
    waiting = [request(b"a", 0), request(b"b", 1), request(b"a", 0), request(b"a", 1), request(b"", 0)]
    assert list(map(AdapterTurns([running]).take, waiting)) == [True, False, False, True, True]
    assert AdapterTurns([]).take(waiting[1])
