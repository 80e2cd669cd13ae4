"""The image-text-to-text pipeline keeps the engine full, and answers as on stock."""

import pytest
import transformers

import pagedllm
import seeing
from pagedllm.backend import pipelines
from seeing import picture, turn


@pytest.mark.parametrize(("batch_size", "bytes_ahead"), [(1, 2**30), (2, 2**30), (1, 1)])
def test_its_inputs_share_steps(batch_size, bytes_ahead, monkeypatch):
    monkeypatch.setattr(pipelines, "_BYTES_AHEAD", bytes_ahead)
    monkeypatch.setattr(pipelines.Ticket, "ready", False)  # as when answers take longer than pictures do
    model, processor = seeing.build()
    pipe = transformers.pipeline("image-text-to-text", model, processor=processor, batch_size=batch_size)
    chats = [[turn(picture(n), "Tell" + "!" * n)] for n in range(6)]

    def answers(backend):
        settings = {"backend": backend, "max_new_tokens": 60, "do_sample": False}
        return [
            each["generated_text"] for (each,) in pipe(text=chats, return_full_text=False, generate_kwargs=settings)
        ]

    expected, waiting, forward = answers("transformers"), [], pipelines._LookAhead.forward
    submitted, redeem = [], pipelines.Ticket.redeem_later
    monkeypatch.setattr(pipelines.Ticket, "redeem_later", lambda *given: submitted.append(1) or redeem(*given))
    monkeypatch.setattr(
        pipelines._LookAhead,
        "forward",
        lambda *given, **named: waiting.append(len(submitted)) or forward(*given, **named),
    )
    assert answers("paged") == expected
    assert len(set(expected)) == 6
    assert pagedllm.stats(model).steps
    assert waiting[0] == (1 if bytes_ahead == 1 else 6 // batch_size)
