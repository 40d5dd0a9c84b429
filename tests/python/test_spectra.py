"""Complex tensors and Fourier transforms, against eager PyTorch."""

import io
import runpy

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators of quantized files
from safetensors.torch import load_file
from torch import fft, nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.nn import functional

import taper as package
from archives import Archive
from helpers import (
    ROOT,
    Function,
    assert_all_close,
    assert_close,
    assert_matches_eager,
    both_forms,
    export,
    in_both_forms,
    rewritten,
    run_eager,
    run_model,
    save_inputs,
    taper,
    taper_json,
    tensors_in,
)


def pairs(tensor):
    """As every door of taper's shows it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def check(function, inputs, tmp_path, decomposed=False, dynamic_shapes=None, others=(), flags=()):
    path = export(function, inputs, tmp_path / "model.pt2", decomposed, dynamic_shapes)
    for case in (inputs, *others):
        with torch.no_grad():
            expected = [pairs(y) for y in tensors_in(function(*(x.clone() for x in case)))]
        assert_all_close(run_model(path, [pairs(x) for x in case], *flags), expected, 1e-5)
    return path


def complex_randn(*shape, dtype=torch.complex64):
    return torch.randn(*shape, dtype=dtype)


def rotary(z, w, x):
    turned = torch.view_as_complex(x.view(4, 3, 2)) * torch.polar(x[0, :3].abs(), x[1, 3:])
    return torch.view_as_real(turned).flatten(1), (z * w.conj() + 2j).sum(-1), z.abs(), z.angle()


def arithmetic(z, w, x):
    return (
        (z + x, x - z, 1 - z, torch.add(z, w, alpha=2), z + (1 - 2j), x * 1j, -z, z * x, z * 0.5j),
        (z / w, z / x, x / z, z / 2j, 3 / z, z * x.double(), z * (x > 0), torch.complex(x, x[0])),
        (z.exp(), z.log(), z.sqrt(), z.sgn(), z.square(), z**3, z**-2, z**0.3, z**x, z**w, z**0),
        (z.real * z.imag, z.conj().imag * 2, z.mH * 2, z.conj_physical(), (1j * x).exp()),
        (z.mean(), z.sum(0, keepdim=True), z.cumsum(-1), z.norm(dim=-1), z == w, z != z.flip(0)),
        (z.to(torch.complex128), x.to(torch.complex64), z.bool(), torch.ones_like(z) * w),
        (torch.where(x > 0, z, x), z.masked_fill(x > 0, 2j), torch.full((2,), 1 + 2j) * 2),
    )


def products(z, w, x):
    return (
        (z @ w.mT, z.mH @ w, z @ w[0], torch.outer(z[0], x[1]), torch.dot(z[0], w[1])),
        (torch.einsum("ij,kj,kl->li", z, w, z), functional.linear(z, w, z[0, :4])),
        functional.conv1d(z[None], w.view(2, 4, 3), z[0, :2]),
    )


def movement(z, w, x):
    index = torch.tensor([2, 0, 2])
    return (
        (z[..., 1::2], z[-1], z.view(2, -1), z.T, z[None, :, None].expand(2, 4, 3, 6).flatten(1)),
        (torch.cat([z, x, w], -1), torch.stack([z, w], -1), z.chunk(2, -1), z.unbind(0)[1]),
        (z[index], z[:, index], z[index, index], z.roll(1, -1), fft.fftshift(z), z.tril()),
        (functional.pad(z, (1, -2), value=3), functional.pad(z, (2, 1), mode="reflect")),
        (
            z.unfold(-1, 3, 2),
            z.repeat(1, 2),
            z.diagonal(),
            z.movedim(1, 0),
            z[x > 0],
            z[0, 0] * w[1, 1],
        ),
    )


def writes(z, w, x):
    y = torch.zeros(4, 6, dtype=z.dtype)
    lazy = y.conj()
    copy = lazy.resolve_conj()
    y[:, :2] = z[:, 4:]
    y[1] *= w[0]
    y.imag[2] = x[0]
    y.real.add_(1)
    torch.view_as_real(y)[3, :, 1] -= 2
    y[torch.tensor([0]), 3:] = 1j
    base = x * 2
    torch.view_as_complex(base.view(4, 3, 2)).mul_(z[0, :3])
    return y, lazy * 1, copy, base


def regions(z, w, x):
    def step(state, row):
        state = state * row[0].sgn() + row
        return state, state * 1j

    with torch.no_grad():
        chosen = torch.cond(x.sum() > 0, lambda z: z * 2j, lambda z: z + 1, (z,))
    return chosen, scan(step, w[0].clone(), z.repeat(10, 1))


COMPLEX = {f.__name__: f for f in (rotary, arithmetic, products, movement, writes, regions)}


@in_both_forms(COMPLEX, {("rotary", "decomposed"), ("writes", "plain")}, lambda name: 3)
def test_complex_tensors(name, decomposed, tmp_path):
    inputs = (complex_randn(4, 6), complex_randn(4, 6), torch.randn(4, 6))
    check(COMPLEX[name], inputs, tmp_path, decomposed)


@pytest.mark.full(seconds=3)
@pytest.mark.parametrize(("dtype", "far"), [(torch.complex64, 1e30), (torch.complex128, 1e250)])
def test_no_square_leaves_the_range(dtype, far, tmp_path):
    z = complex_randn(4, 5, dtype=dtype) * torch.tensor([far, 1 / far, 1, 0, 2], dtype=dtype)
    w = z.flip(0) + (z == 0)
    path = export(lambda z, w: (z.abs(), z / w), (z, w), tmp_path / "model.pt2")
    magnitude, quotient = run_model(path, (pairs(z), pairs(w)))
    np.testing.assert_allclose(magnitude, z.abs(), rtol=1e-6)
    np.testing.assert_allclose(quotient, pairs(z / w), rtol=1e-5, atol=1e-6)


@pytest.mark.full(seconds=2)
def test_the_root_of_a_negative_number_is_the_principal_one(tmp_path):
    z = torch.tensor([-4, complex(-9, -0.0), 0, 2j, -3 + 4j])
    check(lambda z: (z.sqrt(), z.sqrt().real < 0), (z,), tmp_path)


def of_lengths(*lengths):
    return lambda z, x: [(fft.fft(z, n), fft.rfft(x, n), fft.irfft(z, n)) for n in lengths]


def variants(z, x):
    return (
        (fft.ifft(z, 70, norm="ortho"), fft.fft(x, 130), fft.ifft(x, 135, norm="forward")),
        (fft.hfft(z, 140), fft.hfft(x[:, :9]), fft.ihfft(x, 144), fft.irfft(z[:, :5], dim=0)),
        (fft.fft(z[0, :7]), fft.rfft(x > 0, 6, 0), fft.fftfreq(7, 0.3), fft.rfftfreq(8)),
        fft.rfft(x - 1, 160)[:, ::80].angle(),
    )


def several_axes(z, x):
    z, x = z.view(3, 2, 5, 30), x.view(3, 2, 5, 30)
    return (
        (fft.fft2(z), fft.ifft2(x, (72, 4)), fft.rfft2(x, norm="ortho"), fft.irfft2(z)),
        (fft.fftn(z), fft.ifftn(z, (4, -1)), fft.rfftn(x, dim=(3, 0)), fft.irfftn(z, (3, 4, 7))),
        (fft.hfft2(z, (4, 6)), fft.ihfft2(x), fft.hfftn(z, dim=(0, 2)), fft.ihfftn(x, (2, 5))),
        fft.rfft(x.view(3, 2, 5, 2, 15), dim=2),
    )


def short_time(z, x):
    window = torch.hamming_window(40)
    spectrum = torch.stft(x, 144, 30, 40, window, return_complex=True)
    both_sides = torch.stft(z[0], 40, window=window, center=False, normalized=True)
    return (
        (spectrum, both_sides, torch.stft(x, 15, 4, onesided=False, return_complex=True)),
        (torch.istft(spectrum, 144, 30, 40, window), torch.istft(z[:, :9, None], 16, length=5)),
        torch.istft(z.view(3, 20, 15), 38, 38),
        torch.istft(z.view(3, 20, 15)[0], 38, 9, normalized=True, length=160),
        torch.istft(both_sides, 40, window=window, center=False, return_complex=True),
    )


TRANSFORMS = {
    "two_stages": of_lengths(400),
    "short": of_lengths(1, 2, 7, 64, 127),
    "odd": of_lengths(77, 135, 1001),
    "primes": of_lengths(131, 134, 262, 1369),
    "long": of_lengths(4096, 3**10, 1024 * 131),
    **{f.__name__: f for f in (variants, several_axes, short_time)},
}


@in_both_forms(
    TRANSFORMS, {("two_stages", "decomposed")}, lambda name: None if name == "short_time" else 6
)
@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal")
def test_transforms(name, decomposed, tmp_path):
    check(TRANSFORMS[name], (complex_randn(3, 300), torch.randn(3, 300)), tmp_path, decomposed)


@pytest.mark.full(seconds=5)
def test_a_million_points_in_float64(tmp_path):
    x = torch.randn(2**20, dtype=torch.float64)
    assert_matches_eager(lambda x: fft.irfft(fft.rfft(x) ** 2), x, tolerance=1e-13)


def denoised(x):
    window = torch.hann_window(160)
    spectrum = torch.stft(x, 160, 40, window=window, return_complex=True)
    return spectrum.abs(), torch.istft(spectrum * spectrum.abs().sigmoid(), 160, 40, window=window)


@pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=pytest.mark.full)])
def test_any_batch_and_number_of_frames(decomposed, tmp_path):
    others = [(torch.randn(5, 1234),), (torch.randn(2, 330),)]
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    check(denoised, (torch.randn(3, 700),), tmp_path, decomposed, shapes, others)


@pytest.mark.full(seconds=5)
@both_forms
def test_a_dynamic_length_needs_a_bound(decomposed, tmp_path):
    def function(x):
        return fft.fft2(x).real, fft.irfft(fft.rfft(x, dim=0) * 1j, x.shape[0], 0, "ortho")

    inputs, others = (torch.randn(12, 4),), [(torch.randn(n, 4),) for n in (5, 64, 97, 100)]
    bounded = Dim.DYNAMIC(min=4, max=100)
    check(function, inputs, tmp_path, decomposed, ({0: bounded},), others)
    path = check(function, inputs, tmp_path, decomposed, ({0: Dim.DYNAMIC},))
    message = taper("run", path, *save_inputs(others[0], tmp_path), status=1).stderr
    assert "only if it has a bound" in message


def test_other_operators_never_take_a_pair_for_an_axis(tmp_path):
    def function(z):
        (z * 2).conj().add_(1)
        return z.prod(-1), z.tanh(), z.var(0), z.view(torch.float32), torch.add(z, z, alpha=1j)

    path = export(function, complex_randn(2, 2), tmp_path / "model.pt2")
    message = taper("bench", path, status=1).stderr
    for name in ("prod.", "tanh.", "var.", "view.dtype", "add.Tensor", "add_."):
        assert f"aten.{name}" in message
    assert "not supported on complex numbers" in message
    assert "conjugate view" in message


@pytest.mark.full(seconds=3)
def test_istft_stops_where_eager_does(tmp_path):
    inputs = (complex_randn(5, 6), torch.ones(8))
    path = export(lambda z, w: torch.istft(z, 8, 8, window=w), inputs, tmp_path / "model.pt2")
    files = save_inputs((pairs(inputs[0]), torch.hann_window(8)), tmp_path)
    assert "no inverse" in taper("run", path, *files, status=1).stderr


class Filter(nn.Module):
    """Real and complex parameters on both sides of the transforms, and a complex buffer."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.first = nn.Linear(6, 400, dtype=dtype)
        self.window = nn.Parameter(torch.rand(160, dtype=dtype) + 0.5)
        self.gains = nn.Parameter(complex_randn(81, 1, dtype=dtype.to_complex()))
        self.turns = nn.Buffer(complex_randn(7, 82, dtype=dtype.to_complex()).T[1:, 1:])
        self.drop = nn.Dropout(0.0)
        self.last = nn.Linear(400, 5, dtype=dtype)

    def forward(self, x):
        z = torch.stft(self.first(x), 160, 80, window=self.window, return_complex=True)
        silent = (z * 0).abs()  # whose slope is 0, and not NaN
        z = z * self.gains / self.turns + torch.polar(z.abs().log1p() + silent, z.real)
        return self.last(self.drop(torch.istft(z, 160, 80, window=self.window)))


@pytest.mark.full(seconds=2)
def test_pickled_complex_weights(tmp_path):
    """As torch 2.8 and before store them."""

    class Turn(nn.Module):
        def __init__(self):
            super().__init__()
            self.turns = nn.Buffer(complex_randn(4, 3).T[1:])
            self.shift = nn.Parameter(complex_randn(4, dtype=torch.complex128))

        def forward(self, x):
            return x * self.turns + self.shift

    model, x, saved = Turn(), torch.randn(2, 4), io.BytesIO()
    torch.save(model.state_dict(), saved)
    archive = Archive(export(model, x, tmp_path / "model.pt2"))
    archive.members = {
        name: data for name, data in archive.members.items() if "weights/" not in name
    }
    archive.members |= {"data/weights/model.pt": saved.getvalue(), "data/constants/model.pt": b""}
    assert_all_close(run_model(archive.save(tmp_path / "old.pt2"), x), [pairs(model(x))])


def one_step(path, x, y, output):
    np.savez(output.with_name("data.npz"), x=x.numpy(), y=y.numpy())
    flags = ("--steps", 1, "--batch", len(x), "--optimizer", "sgd", "--lr", 1)
    taper("train", path, "--data", output.with_name("data.npz"), "-o", output, *flags)
    return output


@pytest.mark.full(seconds=22)
@both_forms
def test_gradients(decomposed, tmp_path):
    model, x, y = Filter(torch.float64), torch.randn(2, 6).double(), torch.randn(2, 5).double()
    path = export(model, x, tmp_path / "model.pt2", decomposed)
    functional.mse_loss(model(x), y).backward()
    state = load_file(one_step(path, x, y, tmp_path / "out.safetensors"))
    for name, parameter in model.named_parameters():
        assert_close(pairs(parameter.detach()) - state[name], pairs(parameter.grad), 1e-9, name)


@pytest.mark.full(seconds=6)
@pytest.mark.parametrize("training", [False, True])
def test_a_trained_file_keeps_its_complex_weights(training, tmp_path):
    model, x, y = Filter().train(training), torch.randn(2, 6), torch.randn(2, 5)
    path = export(model, x, tmp_path / "model.pt2")
    functional.mse_loss(model(x), y).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    written = torch.export.load(one_step(path, x, y, tmp_path / "out.pt2"))
    for name, expected in model.state_dict().items():
        assert written.state_dict[name].dtype == expected.dtype
        assert_close(pairs(written.state_dict[name]), pairs(expected), what=name)
    assert_all_close(run_eager(written.module(), x), run_eager(model, x))


@pytest.mark.full(seconds=5)
def test_a_written_file_takes_and_gives_complex_tensors(tmp_path):
    def function(z):
        return fft.ifft(z, 140) * 2j, z.abs(), z[1:].mT

    z = complex_randn(3, 9)
    path = rewritten(export(function, z, tmp_path / "model.pt2", dynamic_shapes=({0: Dim.AUTO},)))
    z = complex_randn(5, 9).conj()
    expected = [pairs(y) for y in function(z)]
    actual = torch.export.load(path).module()(z)
    assert [y.is_complex() for y in actual] == [True, False, True]
    assert_all_close([pairs(y) for y in actual], expected)
    assert_all_close(run_model(path, pairs(z)), expected)


@pytest.mark.full(seconds=6)
def test_the_transforms_stay_in_float32(tmp_path):
    check(
        of_lengths(144),
        (complex_randn(3, 99), torch.randn(3, 99)),
        tmp_path,
        flags=("--autocast", "bf16"),
    )
    model, x = Filter().eval(), torch.randn(8, 6)
    path, output = export(model, x, tmp_path / "model.pt2"), tmp_path / "int8.pt2"
    np.savez(tmp_path / "data.npz", x=x.numpy())
    taper_json("quantize", path, "--data", tmp_path / "data.npz", "-o", output, "--no-check")
    written = torch.export.load(output)
    codes = [tuple(w.shape) for w in written.state_dict.values() if w.dtype == torch.int8]
    assert sorted(codes) == [(5, 400), (400, 6)]
    assert_all_close(run_model(output, x), run_eager(written.module(), x), 0.01)


@pytest.mark.full(seconds=5)
def test_python_takes_pairs_and_torch_compile_leaves_complex_ports_to_eager():
    from taper._backend import compile_graph

    def function(z):
        return fft.fft(z) * 2

    z = complex_randn(2, 4)
    model = package.load(torch.export.export(Function(function), (z,)))
    assert_close(model(pairs(z)), pairs(function(z)))
    with pytest.raises((TypeError, package.Error)):
        model(z)
    with pytest.warns(package.Note, match="complex tensor"):
        assert torch.equal(torch.compile(function, backend=compile_graph)(z), function(z))


def whole(name):
    return runpy.run_path(str(ROOT / "bench" / "whole_audio.py"))[name]()


@pytest.mark.full
def test_whispers_encoder_from_the_waveform():
    model, (audio,) = whole("log_mel_whisper")
    assert_matches_eager(model, audio, other_inputs=(torch.zeros_like(audio),))


@pytest.mark.full
def test_wav2vec2_from_the_waveform_to_its_letters(tmp_path):
    model, (audio,) = whole("wav2vec2_ctc")
    path = export(model, audio, tmp_path / "model.pt2", dynamic_shapes=({1: Dim.AUTO},))
    lengths = []
    for case in (audio, audio[:, :20000], torch.zeros(1, 16000)):
        (letters,) = run_model(path, case)
        assert_all_close([letters], run_eager(model, case))
        lengths.append(len(letters))
    assert lengths[0] > lengths[1] > lengths[2] == 0
