"""The files of torchao's quantize_, of PT2E's dynamic form and of older language models.

Layers lie side by side and not in a row, so each reads exactly the input that eager's does, picks
the same codes, and can be held to a float's tolerance."""

import functools
import io
import json
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
from torch import nn
from torchao import quantization as ao
from torchao.quantization import MappingType, PerAxis, PerGroup, PerTensor
from torchao.quantization.linear_quant_modules import Int8DynActInt4WeightQuantizer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack
from torchao.utils import unwrap_tensor_subclass

import taper as package
from archives import Archive
from helpers import (
    assert_all_close,
    assert_matches_eager,
    export,
    run_eager,
    run_model,
    save_inputs,
    taper,
)
from test_archives import rezipped

OPS, AFFINE = torch.ops.quantized_decomposed, torch.ops.torchao
FORMS = ["exported", "unwrapped", "decomposed"]
WIDTH, TOLERANCE = 64, 1e-5
FOUR = {
    "w4": lambda: ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    "a8w4": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)),
    "w8": ao.Int8WeightOnlyConfig,
    "a8w8": ao.Int8DynamicActivationInt8WeightConfig,
}
OTHERS = {
    "w4_rows": lambda: ao.IntxWeightOnlyConfig(torch.int4, PerAxis(0)),
    "w2": lambda: ao.IntxWeightOnlyConfig(torch.int2, PerGroup(16)),
    "w6": lambda: ao.IntxWeightOnlyConfig(torch.int6, PerGroup(32)),
    "w4_asymmetric": lambda: ao.IntxWeightOnlyConfig(
        torch.int4, PerGroup(32), MappingType.ASYMMETRIC
    ),
    "w4_bf16_scales": lambda: ao.IntxWeightOnlyConfig(
        torch.int4, PerGroup(32), scale_dtype=torch.bfloat16
    ),
    "a8w8_rows": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int8, PerAxis(0)),
    "w8_groups": lambda: ao.Int8WeightOnlyConfig(granularity=PerGroup(32)),
    "a8w8_tensor": lambda: ao.Int8DynamicActivationInt8WeightConfig(granularity=PerTensor()),
    "a8w8_asymmetric": lambda: ao.Int8DynamicActivationInt8WeightConfig(
        act_mapping_type=MappingType.ASYMMETRIC
    ),
}


class SideBySide(nn.ModuleDict):
    def forward(self, x):
        return [layer(x) for layer in self.values()]


def quantized(layer, config):
    holder = nn.Sequential(layer).eval()
    ao.quantize_(holder, config, filter_fn=lambda module, _: module is layer)
    return layer


def side_by_side(configs, dtype=torch.float32, bias=True):
    layers = {name: nn.Linear(WIDTH, 40, bias, dtype=dtype) for name in configs}
    return SideBySide({name: quantized(layers[name], configs[name]()) for name in configs}).eval()


def save(module, x, path, form, dynamic_shapes=None):
    if form == "unwrapped":
        unwrap_tensor_subclass(module)
    return export(module, x, path, form == "decomposed", dynamic_shapes)


def tokens(length):
    """Of unlike sizes, with one that is all zeros and one of each sign alone."""
    x = torch.randn(3, length, WIDTH) * torch.logspace(-2, 1, length).view(-1, 1)
    x[0, 0], x[1, 0], x[2, 0] = 0, x[1, 0].abs(), -x[2, 0].abs()
    return x


def assert_as_in_pytorch(path, x, tolerance=TOLERANCE):
    expected = run_eager(torch.export.load(path).module(), x)
    assert_all_close(run_model(path, x), expected, tolerance)


def assert_refused(words, *arguments):
    message = taper(*arguments, status=1).stderr
    assert all(word in message for word in words) and "internal" not in message, message


def kernels_of(path):
    """The notes of lost speed; the dtype in which each weight is prepared for its product, where
    u8 is two codes to a byte; and how many inputs are stored as codes."""
    result = taper("inspect", path, "--stage", "kernels", "--json")
    launches = json.loads(result.stdout)["launches"]

    def dtypes(prepares):
        summaries = [x["summary"] for x in launches if x["prepares"] == prepares]
        summaries = [text for text in summaries if not text.startswith(("copy", "fill"))]  # pads
        return [dtype for text in summaries for dtype in re.findall(r" ([iu]8|i16)\[", text)]

    return SimpleNamespace(
        notes=re.findall("layer '(.*?)'.*(?:runs in float|floats in memory)", result.stderr),
        packed=dtypes(prepares=True),
        coded_inputs=len(dtypes(prepares=False)),
    )


def assert_runs_in_integers(path):
    kernels = kernels_of(path)
    assert (kernels.notes, len(kernels.packed), kernels.coded_inputs) == ([], 1, 1)


@pytest.fixture(scope="module")
def four_configs(tmp_path_factory):
    @functools.cache
    def file_of(form):
        torch.manual_seed(0)
        path = tmp_path_factory.mktemp(form) / "model.pt2"
        return save(side_by_side(FOUR), tokens(5), path, form, ({1: torch.export.Dim.DYNAMIC},))

    return file_of


@pytest.mark.parametrize("form", FORMS)
def test_the_four_configs(four_configs, form):
    path = four_configs(form)
    module = torch.export.load(path).module()
    for length in (2, 37):
        x = tokens(length)
        assert_all_close(run_model(path, x), run_eager(module, x), TOLERANCE)


@pytest.mark.parametrize("form", FORMS)
def test_the_four_configs_keep_their_codes(four_configs, form):
    kernels = kernels_of(four_configs(form))
    assert kernels.notes == []
    assert kernels.packed == ["u8", "u8", "i8", "i8"]
    assert kernels.coded_inputs == 2


@pytest.mark.full(seconds=8)
@pytest.mark.parametrize("form", FORMS)
def test_other_settings(tmp_path, form):
    x = tokens(5)
    path = save(side_by_side(OTHERS), x, tmp_path / "model.pt2", form)
    assert_as_in_pytorch(path, x)
    assert kernels_of(path).notes == ["w4_asymmetric"]


@pytest.mark.full(seconds=4)
@pytest.mark.parametrize("form", ["exported", "decomposed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models(tmp_path, dtype, form):
    x = tokens(5).to(dtype)
    path = save(side_by_side(FOUR, dtype, bias=False), x, tmp_path / "model.pt2", form)
    assert_as_in_pytorch(path, x, torch.finfo(dtype).eps)
    assert kernels_of(path).packed == ["u8", "u8", "i8", "i8"]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = quantized(nn.Embedding(50, WIDTH, padding_idx=3), FOUR["w4"]())
        self.head = nn.Linear(WIDTH, 50, bias=False)
        self.head.weight = self.table.weight

    @torch.no_grad()
    def forward(self, ids):
        return self.table(ids), self.head(self.table(ids))


@pytest.mark.parametrize(
    "form", ["exported", *(pytest.param(f, marks=pytest.mark.full(seconds=2)) for f in FORMS[1:])]
)
def test_embeddings(tmp_path, form):
    ids = torch.tensor([[0, 3, 49], [7, 7, 20]])
    module = Tied().eval()
    expected = run_eager(module, ids)
    path = save(module, ids, tmp_path / "model.pt2", form)
    assert_all_close(run_model(path, ids), expected, TOLERANCE)
    kernels = kernels_of(path)
    assert (kernels.notes, kernels.packed) == ([], ["u8"])  # the head reads the table's


@pytest.mark.full(seconds=2)
@pytest.mark.parametrize("form", ["exported", "decomposed"])
def test_a_convolution_with_groups_of_input_channels(tmp_path, form):
    layer = quantized(nn.Conv2d(8, 6, 3), ao.IntxWeightOnlyConfig(torch.int4, PerGroup(4)))
    x = torch.randn(2, 8, 7, 7)
    path = save(nn.Sequential(layer).eval(), x, tmp_path / "a.pt2", form)
    assert_as_in_pytorch(path, x)
    assert kernels_of(path).notes == ["0"]


@pytest.mark.full(seconds=2)
@pytest.mark.parametrize("form", ["exported", "decomposed"])
def test_a_static_export_takes_another_batch(tmp_path, form):
    module, x = side_by_side(FOUR), tokens(5)
    expected = run_eager(module, x)
    path = save(module, x[:2], tmp_path / "model.pt2", form)
    assert_all_close(run_model(path, x, "--resize"), expected, TOLERANCE)


class WithoutGradients(SideBySide):
    forward = torch.no_grad()(SideBySide.forward)


@pytest.mark.parametrize(
    "form", ["decomposed", pytest.param("exported", marks=pytest.mark.full(seconds=1))]
)
def test_a_no_grad_region_hides_nothing(tmp_path, form):
    module, x = WithoutGradients(side_by_side({"a8w4": FOUR["a8w4"]})), tokens(5)
    path = save(module.eval(), x, tmp_path / "model.pt2", form)
    assert_as_in_pytorch(path, x)
    assert_runs_in_integers(path)


def with_ties(dtype):
    """The first token's scale is 0.5 and its zero point odd, so half of its values lie on ties."""
    x = tokens(4)
    x[0, 1] = torch.arange(WIDTH) * 0.25
    x[0, 1, :2] = torch.tensor([-10.5, 117.0])
    return x.to(dtype)


@pytest.mark.parametrize(
    ("dtype", "decomposed"),
    [
        (torch.float32, False),
        pytest.param(torch.float32, True, marks=pytest.mark.full(seconds=5)),
        pytest.param(torch.bfloat16, False, marks=pytest.mark.full(seconds=3)),
        pytest.param(torch.bfloat16, True, marks=pytest.mark.full(seconds=5)),
        pytest.param(torch.float16, False, marks=pytest.mark.full(seconds=3)),
    ],
)
def test_affine_operators_round_to_the_same_bits(dtype, decomposed):
    def function(x):
        results = []
        for mapping, block, codes, limits, zero_dtype, keepdim in (
            ("ASYMMETRIC", [1, 1, WIDTH], torch.int8, (None, None), torch.int8, False),
            ("ASYMMETRIC", [1, 2, 16], torch.uint8, (0, 15), torch.float32, True),
            ("SYMMETRIC", [3, 1, WIDTH], torch.uint8, (0, 255), torch.int32, False),
            ("SYMMETRIC_NO_CLIPPING_ERR", [3, 4, WIDTH], torch.int8, (-8, 7), torch.int64, True),
        ):
            qparams = AFFINE.choose_qparams_affine(
                x, mapping, block, codes, *limits, None, None, zero_dtype, keepdim
            )
            q = AFFINE.quantize_affine(x, block, *qparams, codes, *limits)
            values = AFFINE.dequantize_affine(q, block, *qparams, codes, *limits, x.dtype)
            results += [*qparams, q, values]
        return results

    assert_matches_eager(function, with_ties(dtype), decomposed=decomposed, tolerance=0)


@pytest.mark.parametrize(
    "decomposed", [False, pytest.param(True, marks=pytest.mark.full(seconds=2))]
)
def test_older_operators_round_to_the_same_bits(decomposed):
    def function(x, scales, zeros):
        results, limits = [], (-128, 127, torch.int8)
        for choose in (OPS.choose_qparams_per_token, OPS.choose_qparams_per_token_asymmetric):
            qparams = choose(x, torch.int8)
            q = OPS.quantize_per_token(x, *qparams, *limits)
            results += [q, OPS.dequantize_per_token(q, *qparams, *limits, torch.float32)]
        for choose, codes in (
            (OPS.choose_qparams.tensor, limits),
            (OPS.choose_qparams_symmetric.tensor, (0, 255, torch.uint8)),
        ):
            qparams = choose(x, *codes[:2], 2**-12, codes[2])
            q = OPS.quantize_per_tensor.tensor(x, *qparams, *codes)
            results += [*qparams, q, OPS.dequantize_per_tensor.tensor(q, *qparams, *codes)]
        for zero_points, codes in ((zeros, limits), (zeros + 0.25, (-8, 7, torch.int8))):
            q = OPS.quantize_per_channel_group(x[0], scales, zero_points, *codes, 32)
            values = OPS.dequantize_per_channel_group(q, scales, zero_points, *codes, 32, x.dtype)
            results += [q, values]
        return *results, OPS.convert_element_type.no_fuse(x, torch.float16)

    scales = torch.tensor([[0.5, 0.1], [0.5, 0.5], [0.01, 2.0], [0.03, 0.07]])
    zeros = torch.tensor([[0, 1], [3, -5], [2, 2], [-7, 7]], dtype=torch.int8)
    inputs = with_ties(torch.float32), scales, zeros
    assert_matches_eager(function, inputs, decomposed=decomposed, tolerance=0)


class Arithmetic(nn.Module):
    """Looks like dequantization, with zero points that no code stands for."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Buffer(torch.randint(-8, 8, (4, 32), dtype=torch.int8))
        self.halves = nn.Buffer(torch.tensor([[0.0], [1.5], [2.0], [-3.0]]))
        self.moving = nn.Buffer(torch.zeros(4, 1))

    def forward(self, scales):
        results = [(self.codes.float() - zero) * scales for zero in (self.halves, self.moving)]
        self.moving += 0.25
        return results


def test_arithmetic_with_other_zero_points_stays_as_it_is(tmp_path):
    module, scales = Arithmetic(), torch.rand(4, 1)
    model = package.load(export(Arithmetic().eval(), scales, tmp_path / "model.pt2"))
    module.load_state_dict(torch.export.load(tmp_path / "model.pt2").state_dict)
    for _ in range(2):
        assert_all_close(model(scales), run_eager(module, scales), 0)


@pytest.mark.full(seconds=2)
@pytest.mark.parametrize("form", ["exported", "decomposed"])
def test_layers_that_an_older_quantizer_swapped(tmp_path, form):
    module = SideBySide({"a": nn.Linear(WIDTH, 40, bias=False)})
    module, x = Int8DynActInt4WeightQuantizer(groupsize=32).quantize(module).eval(), tokens(5)
    path = save(module, x, tmp_path / "model.pt2", form)
    assert_as_in_pytorch(path, x)
    assert_runs_in_integers(path)


@pytest.mark.parametrize(
    "preset", ["xnnpack", pytest.param("x86", marks=pytest.mark.full(seconds=3))]
)
def test_dynamic_pt2e(tmp_path, preset):
    if preset == "x86":
        config = x86.get_default_x86_inductor_quantization_config(is_dynamic=True)
        quantizer = x86.X86InductorQuantizer().set_global(config)
    else:
        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
        quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    x = tokens(5)
    module = SideBySide({"a": nn.Linear(WIDTH, 40)}).eval()
    observed = prepare_pt2e(torch.export.export(module, (x,)).module(), quantizer)
    observed(x)
    path = export(convert_pt2e(observed), x, tmp_path / "model.pt2")
    assert "quantized_decomposed.choose_qparams.tensor" in Archive(path).operators()
    assert_as_in_pytorch(path, 3 * tokens(5))
    assert_runs_in_integers(path)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_executorchs_embeddings(tmp_path, bits):
    """Only ExecuTorch defines them, so the file is made with a stand-in of the same schema."""
    name, half = "embedding_byte" if bits == 8 else f"embedding_{bits}bit", 2 ** (bits - 1)
    codes, scales = torch.randint(-half, half, (9, 32), dtype=torch.int8), torch.rand(9, 4)
    zeros, ids = torch.randint(-2, 2, (9, 4)).float(), torch.tensor([[8, 0], [3, 3]])
    table = ((codes.view(9, 4, 8) - zeros[..., None]) * scales[..., None]).view(9, 32)
    if bits < 8:
        places = torch.tensor([16, 1] if bits == 4 else [1, 4, 16, 64])
        codes = ((codes + half).view(9, -1, len(places)) * places).sum(-1).to(torch.uint8)
    with torch.library._scoped_library("quantized_decomposed", "FRAGMENT") as library:
        library.define(
            f"{name}(Tensor weight, Tensor weight_scales, Tensor? weight_zero_points, "
            "int weight_quant_min, int weight_quant_max, Tensor indices) -> Tensor"
        )
        library.impl(name, lambda *given: given[1].new_empty(*given[5].shape, 32), "Meta")
        path = export(
            lambda ids: getattr(OPS, name)(codes, scales, zeros, -half, half - 1, ids),
            ids,
            tmp_path / "model.pt2",
        )
    assert_all_close(run_model(path, ids), [table[ids].numpy()], 0)


def with_pickle(source, change, path):
    """With change(the pickle of the layer w4's weight) in that pickle's place."""
    archive = Archive(source)
    member = "data/weights/" + archive.weights["w4.weight"]["path_name"]
    archive.members[member] = rezipped(
        archive.members[member],
        lambda name, data: change(data) if name.endswith("data.pkl") else data,
    )
    return archive.save(path)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_subclass_runs_nothing(tmp_path, four_configs, protocol):
    marker = tmp_path / "marker"

    class Opens:
        def __reduce__(self):
            return open, (str(marker), "w")

    data = pickle.dumps(Opens(), protocol)
    path = with_pickle(four_configs("exported"), lambda _: data, tmp_path / "model.pt2")
    assert_refused(["'w4.weight'", "io.open'", "only plain tensors"], "inspect", path)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-40], ["'w4.weight'", "damaged", "malformed"]),
        (lambda data: pickle.dumps([1]), ["'w4.weight'", "damaged", "malformed"]),
        (lambda data: data.replace(b"qdata", b"other"), ["no values", "'w4.weight.qdata'"]),
        (lambda data: data.replace(b"qdata", b"scale"), ["'w4.weight.scale' twice"]),
        (
            lambda data: data.replace(b"K(K\x02", b"K(K\x01"),
            ["'w4.weight.scale'", "[40, 1]", "[40, 2]"],
        ),
        (lambda data: data.replace(b"K(K\x02", b"K(K\x03"), ["'w4.weight.scale'", "bytes"]),
        (lambda data: data.replace(b"torchao.", b"another."), ["another.quantization.Intx"]),
    ],
)
def test_damage_to_a_pickle_is_named(tmp_path, four_configs, change, words):
    path = with_pickle(four_configs("exported"), change, tmp_path / "model.pt2")
    assert_refused(["model.pt2", *words], "inspect", path)


def test_a_damaged_subclass_never_crashes(tmp_path, four_configs):
    rng, statuses = np.random.default_rng(0), []

    def damage(data):
        data = bytearray(data)
        data[rng.integers(len(data))] = rng.integers(256)
        return bytes(data)

    for _ in range(40):
        path = with_pickle(four_configs("exported"), damage, tmp_path / "model.pt2")
        result = taper("inspect", path, status=None)
        assert "internal" not in result.stderr
        statuses.append(result.returncode)
    assert set(statuses) == {0, 1}


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("block_size", {"as_ints": [1, 48]}, ["blocks of [1, 48] do not divide", "[40, 64]"]),
        ("block_size", {"as_ints": [1, 0]}, ["blocks of [1, 0] do not divide"]),
        ("block_size", {"as_ints": [32]}, ["blocks of [32] do not divide"]),
        ("block_size", {"as_ints": [1, 16]}, ["a scale for each of 160 blocks", "[40, 2]"]),
        ("quant_max", {"as_int": 200}, ["int8 has no range of codes from -8 to 200"]),
    ],
)
def test_arguments_that_do_not_fit_are_named(tmp_path, four_configs, name, value, words):
    archive = Archive(four_configs("unwrapped"))
    node = next(node for node in archive.graph["nodes"] if "dequantize_affine" in node["target"])
    next(item for item in node["inputs"] if item["name"] == name)["arg"] = value
    path = archive.save(tmp_path / "model.pt2")
    assert_refused(["model.pt2", "layer 'w4", "dequantize_affine", *words], "inspect", path)


def test_a_subclass_that_is_used_whole_is_refused_with_advice_that_works(tmp_path):
    module = nn.Sequential(quantized(nn.Embedding(50, WIDTH), FOUR["w8"]())).eval()
    ids = torch.tensor([0, 49, 7])
    arguments = export(module, ids, tmp_path / "whole.pt2"), *save_inputs(ids, tmp_path)
    words = ["aten.embedding", "'0.weight' is a tensor subclass", "run_decompositions()"]
    assert_refused(words, "run", *arguments, "-o", tmp_path / "out.npz")
    assert_as_in_pytorch(save(module, ids, tmp_path / "parts.pt2", "decomposed"), ids)


def test_8_bit_floats_are_refused(tmp_path, four_configs):
    weight = quantized(nn.Linear(WIDTH, 48), ao.Float8WeightOnlyConfig()).weight
    archive, saved = Archive(four_configs("exported")), io.BytesIO()
    torch.save(weight, saved)
    archive.members["data/weights/" + archive.weights["w4.weight"]["path_name"]] = saved.getvalue()
    assert_refused(["'w4.weight'", "8-bit floats"], "inspect", archive.save(tmp_path / "a.pt2"))


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "data.npz", x=torch.randn(4, WIDTH), y=torch.randn(4, 40))
    return "--data", tmp_path / "data.npz", "-o", tmp_path / "out.pt2"


def two_layers(config, form, folder):
    module = nn.Sequential(nn.Linear(WIDTH, WIDTH), quantized(nn.Linear(WIDTH, 40), FOUR[config]()))
    return save(module.eval(), torch.randn(4, WIDTH), folder / "model.pt2", form)


@pytest.mark.parametrize(("config", "form"), [("w8", "exported"), ("w4", "decomposed")])
def test_quantize_refuses_them(tmp_path, data, config, form):
    assert_refused(["quantized already"], "quantize", two_layers(config, form, tmp_path), *data)


@pytest.mark.parametrize(
    ("config", "form", "words"),
    [
        ("w4", "exported", ["'1.weight' is a tensor subclass", "neither train nor write"]),
        ("a8w4", "unwrapped", ["layer '1'", "passes no gradient", "--freeze on '0."]),
        ("a8w8", "unwrapped", ["layer '1'", "passes no gradient", "--freeze on '0."]),
    ],
)
def test_what_train_refuses(tmp_path, data, config, form, words):
    path = two_layers(config, form, tmp_path)
    assert_refused(words, "train", path, *data, "--loss", "mse", "--steps", 1)


@pytest.mark.parametrize(
    "form", ["unwrapped", pytest.param("decomposed", marks=pytest.mark.full(seconds=2))]
)
def test_float_parameters_train_around_quantized_weights(tmp_path, data, form):
    path = two_layers("w4", form, tmp_path)
    flags = "--loss mse --steps 1 --optimizer sgd --lr 0.5 --weight-decay 0 --schedule constant"
    taper("train", path, *data, *flags.split())
    module, arrays = torch.export.load(path).module(), np.load(data[1])
    x, y = (torch.from_numpy(arrays[name]) for name in "xy")
    nn.functional.mse_loss(module(x), y).backward()
    torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr=0.5).step()
    trained = torch.export.load(data[3]).state_dict
    expected = module.state_dict()
    assert_all_close([trained[name] for name in expected], list(expected.values()), TOLERANCE)
