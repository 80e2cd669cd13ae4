"""The Triton products, and the library's that stand in for them, on every kind of weight and adapter."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_cases import IMPLEMENTATIONS, load_implementation
from pagedllm_kernels import reference
from weight_kinds import KINDS, QUANTISED, empty_linear

pytest.importorskip("triton")

from pagedllm_kernels.gpu import library, matmul, product_tiles, tiles
from pagedllm_kernels.selfcheck.products import HeadTrial, form_of, random_like
from pagedllm_kernels.selfcheck.tolerance import difference
from pagedllm_kernels.selfcheck.trial import Inputs, Judge

F16, F32 = torch.float16, torch.float32
LORA = {"rank": 16}
ADAPTERS = {
    "lora": [LORA],
    "rank-1": [{"rank": 1, "half": True}],
    "rank-past-a-tile": [{"rank": 150}],
    "dora-with-a-bias": [{"rank": 5, "dora": True, "bias": True}],
    "stacked": [{"rank": 8, "bias": True}, {"rank": 20, "half": True, "dora": True}, {"rank": 3}],
    "by-row": [{"rank": 8, "number": 1, "dora": True}, {"rank": 70, "number": 2, "bias": True}, {"rank": 4}],
}


@pytest.fixture(params=IMPLEMENTATIONS[1:])
def inputs(request):
    return Inputs(load_implementation(request.param)[1])


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that are launched."""
    names = []

    class Noted:
        def __init__(self, name):
            self.name, self.kernel = name, getattr(matmul, name)

        def __getitem__(self, grid):
            names.append(self.name.removesuffix("_kernel"))
            return self.kernel[grid]

    for name in ("project_kernel", "gated_kernel"):
        monkeypatch.setattr(matmul, name, Noted(name))
    return names


def make(inputs, kind, columns, depth, dtype=F32, **more):
    return random_like(empty_linear(kind, columns, depth, dtype, **more), inputs)


def depth_for(kind):
    """Enough to be split. Where the groups allow it, it ends inside a tile."""
    group = QUANTISED.get(kind, (None, None))[1] or 32
    return group * tiles.tiles_in(540, group)


def assert_right(results, x, parts, numbers=None):
    for result, part in zip(results, parts, strict=True):
        expected = reference.linear(x.float(), part, adapters=numbers)
        assert 0.3 < expected.std() < 4
        assert difference(result.sum(0, dtype=F32), expected, x.dtype) == ""


def assert_gated(actual, x, gate, up, activation, numbers=None):
    gates, ups = (reference.linear(x.float(), part, adapters=numbers) for part in (gate, up))
    gates = functional.silu(gates) if activation == "silu" else functional.gelu(gates, approximate="tanh")
    assert actual.dtype == x.dtype
    assert difference(actual, gates * ups, x.dtype) == ""


def pretend_chip(monkeypatch, device, **changes):
    chip = tiles.chip_of(device)._replace(**changes)
    for module in (matmul, product_tiles):
        monkeypatch.setattr(module, "chip_of", lambda _: chip)


@pytest.mark.parametrize(("rows", "dtype"), [(3, F16), (20, F16), (2, F32)], ids=["short", "medium", "fp32"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_weight_gives_the_references_product(inputs, launches, kind, rows, dtype):
    depth, columns = depth_for(kind), 16 if kind == "transposed" else 13
    x = inputs.normal(rows, depth, dtype=dtype)
    parts = [make(inputs, kind, 144, depth, dtype, bias=True), make(inputs, kind, columns, depth, dtype)]

    results = matmul.project(x, parts, invariant=False)

    assert launches == ["project"]
    assert len(results[0]) > 1
    assert_right(results, x, parts)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_are_inside_the_products_launch(inputs, launches, name, rows):
    x, numbers = inputs.normal(rows, 528, dtype=F16), inputs.int32([(row + 1) % 4 for row in range(rows)])
    numbers = numbers if name == "by-row" else None
    adapted = {"dtype": F16, "bias": True, "adapters": ADAPTERS[name]}
    query, key = make(inputs, "dense", 72, 528, **adapted), make(inputs, "dense", 16, 528, F16)
    value = make(inputs, "dense", 16, 528, **adapted | {"adapters": [ADAPTERS[name][0] | {"rank": 7}]})
    value = value._replace(adapters=(value.adapters[0]._replace(scale=-0.5),))

    results = matmul.project(x, [query, key, value], invariant=False, adapters=numbers)

    assert launches == ["project"]
    assert len(results[0]) > 1
    assert_right(results, x, [query, key, value], numbers)


@pytest.mark.parametrize(
    ("kinds", "adapters", "rows", "activation"),
    [
        (("nf4-nested", "nf4-nested"), ("lora", "lora"), 1, "silu"),
        (("int8", "int4-zeros"), ("dora-with-a-bias", None), 5, "gelu_tanh"),
        (("transposed", "fp8-blocks"), (None, "by-row"), 18, "silu"),
        (("dense", "dense"), ("stacked", "rank-past-a-tile"), 4, "gelu_tanh"),
        pytest.param(("nf4", "nf4"), ("lora", "by-row"), 390, "silu", marks=pytest.mark.slow),
    ],
    ids=["qlora", "two-codes", "by-row", "passes", "large"],
)
def test_gate_and_up_of_any_kinds_take_one_launch(inputs, launches, kinds, adapters, rows, activation):
    x, numbers = inputs.normal(rows, 256, dtype=F16), inputs.int32([row % 4 for row in range(rows)])
    gate, up = (
        make(inputs, kind, 80, 256, F16, bias=True, adapters=ADAPTERS.get(name, ()))
        for kind, name in zip(kinds, adapters, strict=True)
    )

    actual = matmul.gated(x, gate, up, activation, invariant=False, adapters=numbers)

    assert launches == ["gated"]
    assert_gated(actual, x, gate, up, activation, numbers)


def test_an_unknown_activation_is_refused(inputs):
    x, part = inputs.normal(1, 16, dtype=F32), make(inputs, "dense", 16, 16)

    for function in (matmul.gated, library.library_gated):
        with pytest.raises(ValueError, match="not 'gelu'"):
            function(x, part, part, "gelu", False)


def test_any_number_of_parts_take_a_launch_for_each_kind_and_have_one_dtype(inputs, launches):
    x = inputs.normal(2, 512, dtype=F16)
    forms = [("dense", 16), ("nf4", 16), ("dense", 32), ("dense", 1), ("nf4", 48), ("dense", 7), ("dense", 800)]
    parts = [make(inputs, kind, columns, 512, F16, bias=columns % 2) for kind, columns in forms]
    parts[1] = make(inputs, "nf4", 16, 512, F16, adapters=[LORA])
    parts.append(make(inputs, "nf4", 16, 512, F16, adapters=[LORA | {"dora": True}]))

    results = matmul.project(x, parts, invariant=False)

    assert launches == ["project"] * 3
    assert {result.dtype for result in results} == {F32}
    assert_right(results, x, parts)


def test_an_adapter_that_has_diverged_spoils_only_its_own_rows(inputs):
    x, numbers = inputs.normal(4, 64, dtype=F32), inputs.int32([0, 1, 2, 1])
    part = make(inputs, "dense", 16, 64, adapters=[LORA | {"dora": True}, LORA | {"number": 1}])
    for tensor in (part.adapters[0].down, part.adapters[0].up, part.adapters[0].gains):
        tensor.fill_(torch.nan)

    for function in (matmul.project, library.library_project):
        (result,) = function(x, [part], False, adapters=numbers)

        assert result[:, 0].isnan().all()
        assert_right([result[:, 1:]], x[1:], [part], numbers[1:])


def test_a_young_fp32_adapter_is_not_rounded_to_fp16(inputs):
    x, part = inputs.normal(2, 64, dtype=F16), make(inputs, "dense", 16, 64, F16, adapters=[LORA])
    (adapter,) = part.adapters
    part = part._replace(adapters=(adapter._replace(up=adapter.up * 1e-8, scale=1e8),))

    assert_right(matmul.project(x, [part], False), x, [part])


@pytest.mark.parametrize("kind", ["dense", pytest.param("nf4", marks=pytest.mark.slow)])
def test_an_invariant_row_has_the_same_bits_whatever_its_neighbours_use(inputs, kind):
    x, numbers = inputs.normal(70, 576, dtype=F32), inputs.int32([row % 4 for row in range(70)])
    part = make(inputs, kind, 24, 576, adapters=ADAPTERS["by-row"])

    together = matmul.linear(x, part, True, numbers)

    for row in (1, 66, 67):
        assert torch.equal(matmul.linear(x[row], part, True, numbers[row : row + 1]), together[row])
    assert torch.equal(matmul.linear(x[68], part, True), together[68])


@pytest.mark.parametrize(
    ("kind", "adapters", "rows", "count", "launched"),
    [
        ("dense", [], 64, 1, True),
        ("dense", [], 65, 1, False),
        ("transposed", [], 65, 1, False),
        ("dense", [], 65, 2, True),
        ("dense", [], 513, 2, False),
        ("dense", [LORA], 513, 2, True),
        ("int8", [], 513, 1, True),
    ],
)
def test_the_library_takes_only_large_plain_products(inputs, launches, kind, adapters, rows, count, launched):
    x, parts = inputs.normal(rows, 16, dtype=F16), [make(inputs, kind, 16, 16, F16, adapters=adapters)] * count

    assert_right(matmul.project(x, parts, invariant=False), x, parts)
    assert launches == ["project"] * launched
    matmul.project(x[:65], parts, invariant=True)
    assert len(launches) == launched + 1


@pytest.mark.parametrize(("kind", "rows", "launched"), [("dense", 3, False), ("nf4", 3, True), ("nf4", 129, False)])
def test_without_tensor_cores_we_only_unpack_for_few_rows(inputs, launches, monkeypatch, kind, rows, launched):
    pretend_chip(monkeypatch, inputs.device, products={2: tiles._BEFORE_AMPERE_PRODUCTS})
    x = inputs.normal(rows, 64, dtype=F16)
    parts = [make(inputs, kind, 32, 64, F16, bias=True, adapters=[LORA]), make(inputs, kind, 32, 64, F16)]

    assert_right(matmul.project(x, parts, False), x, parts)
    assert_gated(matmul.gated(x, *parts, "gelu_tanh", False), x, *parts, "gelu_tanh")
    assert launches == ["project", "gated"] * launched


@pytest.fixture
def ptx(monkeypatch):
    """Teaches the interpreter our two instructions, by NVIDIA's manual. It lists those that it ran."""
    from triton.runtime import interpreter

    ran = set()

    def run(text, constraints, values, types, *_):
        ran.add(text)
        words = [value.data.view(np.uint32).astype(np.uint64) for value in values]
        if text == "mov.b32 {$0, $1}, $2;":
            results = [(words[0] >> shift).astype(np.uint16) for shift in (0, 16)]
        else:
            assert text == "prmt.b32 $0, $1, $2, $3;"
            eight, places = words[0] | words[1] << 32, [words[2] >> 4 * n & 15 for n in range(4)]
            assert all((place < 8).all() for place in places), "the top bit would spread the byte's sign"
            results = [sum((eight >> 8 * place & 255) << 8 * n for n, place in enumerate(places)).astype(np.uint32)]
        signed = [result.view(f"i{result.itemsize}") for result in results]
        handles = [interpreter.TensorHandle(data, getattr(interpreter.tl, str(data.dtype))) for data in signed]
        return type("Call", (), {"get_result": staticmethod(handles.__getitem__)})

    monkeypatch.setattr(interpreter.interpreter_builder, "create_inline_asm", run, raising=False)
    return ran


@pytest.mark.parametrize("deal", [2, 4, 8])
def test_a_table_in_registers_gives_the_same_numbers(ptx, monkeypatch, deal):
    inputs = Inputs(load_implementation("triton-interpreted")[1])
    products = tiles._NVIDIA_PRODUCTS._replace(packed=tiles._PACKED._replace(deal=deal))
    x, part = inputs.normal(2, 192, dtype=F16), make(inputs, "nf4-nested", 70, 192, F16)
    pretend_chip(monkeypatch, inputs.device, products={2: products})
    gathered = matmul.linear(x, part)

    pretend_chip(monkeypatch, inputs.device, products={2: products}, permutes_bytes=True)
    permuted = matmul.linear(x, part)

    assert len(ptx) == 2
    assert torch.equal(permuted, gathered)
    assert_right([permuted[None]], x, [part])


@pytest.mark.parametrize("kind", KINDS)
def test_the_library_is_right_for_every_kind_a_slice_at_a_time(monkeypatch, kind):
    monkeypatch.setattr(library, "_CONVERTED_AT_ONCE", 1)
    inputs, depth = Inputs(torch.device("cpu")), depth_for(kind)
    x, numbers = inputs.normal(5, depth, dtype=F32), inputs.int32([2, 0, 1, 3, 2])
    gate = make(inputs, kind, 528, depth, F16, bias=True, adapters=ADAPTERS["by-row"])
    up = make(inputs, kind, 528, depth, bias=True)

    for given in (numbers, None):
        assert_right(library.library_project(x, [gate, up], False, adapters=given), x, [gate, up], given)
    assert_gated(library.library_gated(x, gate, up, "silu", False, numbers), x, gate, up, "silu", numbers)


@pytest.mark.parametrize("kind", KINDS)
def test_the_library_never_waits_for_the_device_or_converts_a_whole_weight(kind):
    """A meta tensor has no numbers to read. And one that was made on the host would have to be copied."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not op.is_view:
                assert result.is_meta
                assert result.numel() <= 2**24
            return result

    x, numbers = torch.empty(3, 6144, device="meta"), torch.empty(3, dtype=torch.int32, device="meta")
    part = empty_linear(kind, 4096, 6144, F16, bias=True, adapters=ADAPTERS["by-row"])

    with Watch():
        (result,) = library.library_project(x, [part], False, adapters=numbers)

    assert result.shape == (1, 3, 4096)


def test_each_kind_has_its_own_form_and_a_random_one_keeps_it():
    inputs = Inputs(torch.device("cpu"))
    parts = [empty_linear(kind, 384, 384, F16) for kind in KINDS]
    parts += [empty_linear("dense", 384, 384, F16, adapters=adapters) for adapters in ADAPTERS.values()]

    assert len(set(map(form_of, parts))) == len(parts)
    assert [form_of(random_like(part, inputs)) for part in parts] == list(map(form_of, parts))


def test_a_quantised_head_has_a_trial(inputs, launches):
    judge = Judge()

    HeadTrial.of(make(inputs, "int4", 40, 128, F16), False).run(judge)

    assert launches
    assert judge.faults == {}
