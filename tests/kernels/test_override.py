import pytest
import torch

from pagedllm_kernels import cpu, for_device, reference

CPU = torch.device("cpu")


@pytest.mark.parametrize(("name", "kernels"), [("torch", reference), ("numba", cpu), ("", cpu)])
def test_the_variable_chooses_the_kernels(monkeypatch, name, kernels):
    monkeypatch.setenv("PAGEDLLM_KERNELS", name)
    assert for_device(CPU) is kernels


@pytest.mark.parametrize(
    ("name", "device", "advice"),
    [("cuda", "cpu", "triton, numba or torch"), ("numba", "cuda", "on the CPU"), ("triton", "cpu", "TRITON_INTERPRET")],
)
def test_a_choice_that_cannot_be_had_is_an_error(monkeypatch, name, device, advice):
    pytest.importorskip("triton")
    pytest.importorskip("pagedllm_kernels.gpu")  # while Triton still interprets
    monkeypatch.setenv("PAGEDLLM_KERNELS", name)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match=f"PAGEDLLM_KERNELS.*{advice}"):
        for_device(torch.device(device))
