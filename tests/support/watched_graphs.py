"""Counting what is recorded and replayed, on a GPU or on the stand-in."""

import contextlib
import threading
from unittest import mock

import stand_in
from pagedllm.runner.capture import Recorder
from pagedllm.runner.runner import Runner

# Few graphs, and so a quick start.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32}


class Seen:
    def __init__(self, device, card):
        self.device, self.card = device, card
        self.recorded = self.replayed = self.steps = self.decodes = self.replayed_decodes = 0
        self.recording_threads = set()

    @contextlib.contextmanager
    def all_replayed(self):
        recorded, replayed, steps = self.recorded, self.replayed, self.steps
        yield
        assert self.recorded == recorded
        assert self.replayed - replayed == self.steps - steps > 0


@contextlib.contextmanager
def watched(device, **card):
    record, replay, run = Recorder.record, Recorder.replay, Runner.run

    def counted_record(*arguments):
        number = record(*arguments)
        seen.recorded += 1
        seen.recording_threads.add(threading.current_thread())
        return number

    def counted_replay(*arguments):
        seen.replayed += 1
        replay(*arguments)

    def counted_run(runner, plan):
        before = seen.replayed
        pending = run(runner, plan)
        seen.steps += 1
        # Steps in which any request decodes, unless a prompt makes them too large for launches to matter.
        tokens = len(plan.decodes.seats) + sum(len(chunk.tokens) for chunk in plan.chunks)
        if (plan.decodes.seats or any(chunk.draws > 1 for chunk in plan.chunks)) and tokens <= 512:
            seen.decodes += 1
            seen.replayed_decodes += seen.replayed > before
        return pending

    with (
        stand_in.installed(**card) if device == "cpu" else contextlib.nullcontext() as installed,
        mock.patch.multiple(Recorder, record=counted_record, replay=counted_replay),
        mock.patch.object(Runner, "run", counted_run),
    ):
        seen = Seen(device, installed)
        yield seen
