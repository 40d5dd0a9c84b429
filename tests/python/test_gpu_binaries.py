"""What the vendors' compilers make of kernels: spills, matrix instructions, each knob's mark."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers

from gpu_counts import TARGETS, count_accesses, kernels_in, output_of, spilling
from gpus import TOOLCHAINS, require_compiler, require_program
from helpers import TAPER, export, taper, taper_json
from quantizing import Residual

MATRIX_INSTRUCTIONS = {
    "fp16": r"HMMA\.\w+\.F32 |v_(mfma|wmma)_f32_\w+f16",
    "bf16": r"HMMA\.\w+\.F32\.BF16|v_(mfma|wmma)_f32_\w+bf16",
    "int8": r"IMMA\.\w+\.U8\.S8|v_(mfma|wmma)_i32_\w+iu?8",
}


def small_resnet():
    block = torchvision.models.resnet.Bottleneck(16, 8, 1, torch.nn.Conv2d(16, 32, 1))
    return torch.nn.Sequential(torch.nn.Conv2d(3, 16, 7, 2, 3), torch.nn.ReLU(), block)


def bert(**sizes):
    model = transformers.BertModel(transformers.BertConfig(return_dict=False, **sizes))
    return model, (torch.randint(100, (1, 128)), torch.ones(1, 128, dtype=torch.long))


MODELS = {
    "resnet50": lambda: (torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)),
    "bert": bert,
    "lstm": lambda: (torch.nn.LSTM(256, 512, 2, batch_first=True), torch.randn(8, 128, 256)),
    "resnet18": lambda: (torchvision.models.resnet18(), torch.randn(1, 3, 224, 224)),
    "small_resnet": lambda: (small_resnet(), torch.randn(1, 3, 32, 32)),
    "small_bert": lambda: bert(
        vocab_size=100,
        hidden_size=128,
        num_attention_heads=2,
        intermediate_size=128,
        num_hidden_layers=1,
    ),
    "small_classifier": lambda: (Residual(), torch.randn(4, 3, 8, 8)),
}


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    @functools.cache
    def make(name, quantized=False):
        model, inputs = MODELS[name]()
        if not quantized:
            return export(model.eval(), inputs, folder / f"{name}.pt2")
        first = inputs if isinstance(inputs, tuple) else (inputs,)
        names = [row["name"] for row in taper_json("inspect", make(name))["inputs"]]
        np.savez(folder / "data.npz", **{n: x.numpy() for n, x in zip(names, first, strict=True)})
        taper(
            "quantize",
            make(name),
            "--data",
            folder / "data.npz",
            "-o",
            folder / f"{name}-8.pt2",
            "--no-check",
        )
        return folder / f"{name}-8.pt2"

    return make


def cases(whole, quick):
    every = [(*case, target) for case in whole for target in TARGETS]
    return quick + [
        pytest.param(*c, marks=pytest.mark.full(seconds=15)) for c in every if c not in quick
    ]


@pytest.mark.parametrize(
    ("name", "precision", "target"),
    cases(
        [("resnet50", kind) for kind in ("fp32", "fp16", "int8")]
        + [("bert", kind) for kind in ("fp32", "bf16", "int8")]
        + [("lstm", kind) for kind in ("fp32", "fp16", "bf16")],
        [
            ("small_bert", "fp16", "sm_80"),
            ("small_bert", "bf16", "gfx942"),
            ("lstm", "bf16", "sm_90"),
            ("lstm", "fp16", "gfx90a"),
            ("small_resnet", "int8", "sm_90"),
            ("small_resnet", "int8", "gfx90a"),
            ("small_resnet", "fp16", "gfx1100"),
        ],
    ),
)
def test_inference(name, precision, target, file_of, tmp_path):
    environment = require_compiler(target)
    flags = [file_of(name, precision == "int8"), "--target", target]
    flags += ["--autocast", precision] if precision.endswith("16") else []
    launches = taper_json("inspect", *flags, "--stage", "kernels", env=environment)["launches"]
    files = taper_json("inspect", *flags, "--stage", "binary", "-o", tmp_path, env=environment)
    binary = files["files"][1]["path"]
    kernels = kernels_in(binary, target)
    assert set(kernels) == {launch["kernel"] for launch in launches}
    assert spilling(binary, target, kernels) == []
    if precision == "fp32":
        return
    products = [
        launch
        for launch in launches
        if "contract" in launch["summary"]
        and launch["schedule"] != "adds the parts"
        # Quantizing leaves attention in float.
        and not (precision == "int8" and "attention" in launch["summary"])
    ]
    assert products
    widens = (precision, target) == ("fp16", "gfx90a")
    wanted = r"v_mfma_f32_\w+f32" if widens else MATRIX_INSTRUCTIONS[precision]
    for launch in products:
        code = kernels[launch["kernel"]]
        assert re.search(wanted, code), launch
        assert "LDSM" in code or not target.startswith("sm_"), launch


@pytest.mark.full(seconds=10)
@pytest.mark.parametrize("target", TARGETS)
def test_packed_codes_get_matrix_instructions_and_dot_products(target, tmp_path):
    environment, x = require_compiler(target), torch.randn(32, 1024)
    rows = torch.export.Dim("rows", min=1, max=512)
    layer = torch.nn.Linear(1024, 2048)
    path, packed = tmp_path / "float.pt2", tmp_path / "int4.pt2"
    torch.export.save(torch.export.export(layer, (x,), dynamic_shapes=({0: rows},)), path)
    np.savez(tmp_path / "data.npz", x=x.numpy())
    flags = "--weight-bits", 4, "--no-check", "--no-mixed-precision"
    taper("quantize", path, "--data", tmp_path / "data.npz", "-o", packed, *flags)
    flags = packed, "--target", target
    launches = taper_json("inspect", *flags, "--stage", "kernels", env=environment)["launches"]
    files = taper_json("inspect", *flags, "--stage", "binary", "-o", tmp_path, env=environment)
    binary = files["files"][1]["path"]
    kernels = kernels_in(binary, target)
    assert spilling(binary, target, kernels) == []
    codes = [kernels[each["kernel"]] for each in launches if "contract" in each["summary"]]
    assert re.search(r"IMMA\.16832\.S8\.S8|v_(mfma|wmma)_i32_", codes[0])
    assert re.search(r"IDP\.4A|v_dot4", codes[-1])


@pytest.mark.parametrize(
    ("name", "target"), cases([("resnet18",)], [("small_classifier", "sm_90")])
)
def test_quantization_aware_step(name, target, file_of, tmp_path):
    tool, binary = TAPER.with_name("step_binary"), tmp_path / "step"
    listing = output_of(tool, file_of(name), target, binary, env=require_compiler(target))
    kernels = kernels_in(binary, target)
    assert set(kernels) == set(map(int, re.findall(r"^kernel_(\d+)", listing, re.M)))
    assert spilling(binary, target, kernels) == []


def tile_code(target, binary, **changes):
    """The instructions of a float16 product whose threads have 64 sums each."""
    threads = 128 if target.startswith("sm_") else 64
    fields = {"rows": 128, "columns": threads // 2, "depth": 32, "threads": threads}
    fields |= {"stages": 2, "splits": 1, "matrix_instr_nonkdim": 16, "kpack": 2}
    words = [f"{name}={value}" for name, value in (fields | changes).items()]
    output_of(TAPER.with_name("tile_binary"), target, binary, *words, env=require_compiler(target))
    return kernels_in(binary, target)


def registers_of(binary):
    notes = output_of(require_program("llvm-readelf-19"), "--notes", binary)
    return int(re.search(r"\.vgpr_count: +(\d+)", notes)[1])


@pytest.mark.parametrize("target", ["gfx90a", "gfx942"])
def test_mfma_knobs_reach_the_machine_code(target, tmp_path):
    # gfx90a widens float16, since its own instructions for that flush subnormals.
    shapes = ("16x16x4", "32x32x2") if target == "gfx90a" else ("16x16x16", "32x32x8")
    for side, shape in zip((16, 32), shapes, strict=True):
        for kpack, read in ((1, "b64"), (2, "b128")):
            code = tile_code(target, tmp_path / "tile", matrix_instr_nonkdim=side, kpack=kpack)[0]
            assert set(re.findall(r"v_mfma_f32_(\d+x\d+x\d+)", code)) == {shape}
            before_the_epilogue = code[: code.rindex("v_mfma")]
            assert set(re.findall(r"ds_read\w*_(b\d+)", before_the_epilogue)) == {read}


@pytest.mark.parametrize(("target", "waves", "budget"), [("gfx942", 8, 64), ("gfx1100", 16, 96)])
def test_waves_per_eu_sets_the_register_budget(target, waves, budget, tmp_path):
    tile = {"columns": 128, "threads": 256, "stages": 1, "depth": 16, "kpack": 1}
    tile_code(target, tmp_path / "free", **tile)
    tile_code(target, tmp_path / "bound", waves_per_eu=waves, **tile)
    assert registers_of(tmp_path / "bound") <= budget < registers_of(tmp_path / "free")


def test_common_knobs_reach_the_machine_code(tmp_path):
    def code(**changes):
        return tile_code("sm_90", tmp_path / "tile", **changes)

    usual = code()[0]
    products = usual.count("HMMA")
    assert code(rows=64)[0].count("HMMA") == code(threads=256)[0].count("HMMA") == products // 2
    assert "DEPBAR.LE SB0, 0x1" not in usual and "DEPBAR.LE SB0, 0x1" in code(stages=3)[0]
    assert ".128 [" in usual and not re.search(r"LDG\S*\.128", code(vector=2)[0])
    assert len(code(splits=3)) == 2
    [clustered] = code(splits=2).values()
    assert "UCGABAR" in clustered and "UCGABAR" not in usual


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_product_has_no_bank_conflicts_and_reads_each_tile_once(target, tmp_path):
    x = torch.randn(256, 512).half()
    path = export(torch.nn.Linear(512, 256, bias=False).half(), x, tmp_path / "model.pt2")
    [launch] = count_accesses(path, [x], target, tmp_path)
    rows, columns = map(int, re.match(r"tile (\d+)x(\d+)", launch["schedule"]).groups())
    assert launch["passes"] > 0 == launch["conflicts"]
    assert launch["moved"] == 2 * 256 * 256 * (512 // rows + 512 // columns + 1)


class Ordering(torch.nn.Module):
    def forward(self, x, w):
        return (x @ w).float().sort().indices


@pytest.fixture(scope="module")
def ordering(tmp_path_factory):
    inputs = (torch.randn(32, 64).half(), torch.randn(64, 64).half())
    return export(Ordering(), inputs, tmp_path_factory.mktemp("ordering") / "model.pt2")


@pytest.mark.parametrize(
    "target", ["sm_110", "sm_120", "compute_80", "gfx1030", "gfx1101", "gfx1201"]
)
def test_the_other_targets_compile(target, ordering, tmp_path):
    flags = ("--target", target, "--stage", "binary", "-o", tmp_path)
    files = taper_json("inspect", ordering, *flags, env=require_compiler(target))["files"]
    binary = Path(files[1]["path"]).read_bytes()
    assert b".target sm_80" in binary if target == "compute_80" else binary.startswith(b"\x7fELF")


def test_an_architecture_that_hiprtc_lacks_is_an_error_and_no_crash(ordering):
    flags = ("--target", "gfx950", "--stage", "binary")
    result = taper("inspect", ordering, *flags, env=require_compiler("gfx950"), status=1)
    assert "too old for gfx950" in result.stderr


def test_nvrtc_works_from_cuda_home_alone(ordering):
    """Without its cache, the loader knows only the system's own folders."""
    loader = re.search(r"/\S*/ld-linux\S+", output_of("ldd", TAPER))[0]
    flags = ("--target", "sm_80", "--stage", "binary")
    environment = require_compiler("sm_80") | {"LD_LIBRARY_PATH": ""}
    said = output_of(loader, "--inhibit-cache", TAPER, "inspect", ordering, *flags, env=environment)
    assert "kernels.cubin" in said


def test_hip_source_agrees_with_hiprtcs_own_header(file_of):
    """Before 6.3, hiprtc has no flag that leaves the header out."""
    require_compiler("gfx90a")
    flags = ("--target", "gfx90a", "--autocast", "fp16", "--stage", "source")
    source = taper("inspect", file_of("small_bert"), *flags).stdout
    script = f"""
import ctypes, sys
hiprtc, program = ctypes.CDLL("{TOOLCHAINS}/lib/libhiprtc.so.6"), ctypes.c_void_p()
hiprtc.hiprtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), b"k.cu", 0, None, None)
flags = (ctypes.c_char_p * 3)(b"--offload-arch=gfx90a", b"-O3", b"-w")
status, log = hiprtc.hiprtcCompileProgram(program, 3, flags), ctypes.create_string_buffer(1 << 20)
hiprtc.hiprtcGetProgramLog(program, log)
sys.exit(log.value.decode()[:3000] if status else 0)
"""
    subprocess.run([sys.executable, "-c", script], input=source, text=True, check=True)


def test_a_sort_reads_both_places_again_after_each_barrier(ordering, tmp_path):
    """Another thread may have changed either. Told otherwise, NVRTC keeps one in a register."""
    flags = ("--target", "sm_120", "--stage", "binary", "-o", tmp_path)
    files = taper_json("inspect", ordering, *flags, env=require_compiler("sm_120"))["files"]
    source = Path(files[0]["path"]).read_text()
    number = re.findall(r"#define KERNEL kernel_(\d+)", source[: source.index("sort_i32_")])[-1]
    stages = kernels_in(files[1]["path"], "sm_120")[int(number)].split("BAR.SYNC")[1:]
    assert stages
    assert all(len(re.findall(r"LDG\.E\.64 ", stage)) >= 2 for stage in stages)
