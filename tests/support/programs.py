"""The programs that a model's layers become."""

from pagedllm.models import attach
from pagedllm.models.modes import without_gradients
from pagedllm.models.programs.fusion import Fusion
from pagedllm.options import Options


@without_gradients
def traced(model):
    fusion = Fusion(attach.attach(model, Options()), lambda: attach._shadow(model))
    return [run.program for run in fusion.runs(attach._shadow(model))]
