"""Times one case in eager PyTorch or torch.compile, each at its best: channels last, cuDNN's own
tuning, frozen weights, CUDA graphs, and a model that is wholly float16 in place of autocast."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

import networks

LEAST_RUNS, WARM_RUNS, QUEUED_RUNS = 5, 4, 10


def median_ms(measure: Callable[[], float], seconds: float) -> float:
    for _ in range(WARM_RUNS):
        measure()
    end, times = time.monotonic() + seconds, list[float]()
    while len(times) < LEAST_RUNS or time.monotonic() < end:
        times.append(measure())
    return statistics.median(times)


class Peer:
    def __init__(self, options: Namespace, name: str, precision: str, runtime: str) -> None:
        self.options, self.name, self.runtime = options, name, runtime
        self.dtype = torch.float16 if precision in ("fp16", "half") else torch.float32
        self.device = "cuda" if torch.cuda.is_available() else "cpu"

    def arranged(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype) if x.is_floating_point() else x
        is_picture = x.dim() == 4 and self.name != "attention"
        x = x.contiguous(memory_format=torch.channels_last) if is_picture else x
        return x.pin_memory() if self.device == "cuda" else x

    def placed(self, model: nn.Module) -> Any:
        model = model.to(self.device, self.dtype)
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        mode = "reduce-overhead" if self.device == "cuda" else "default"
        return torch.compile(model, mode=mode) if self.runtime == "compile" else model

    def with_fake_quantization(self, model: nn.Module, example: Tensor) -> nn.Module:
        if self.runtime != "torchao":
            from torch.ao.quantization import get_default_qat_qconfig_mapping
            from torch.ao.quantization.quantize_fx import prepare_qat_fx

            return prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (example,))
        from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
        from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

        config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
        exported = torch.export.export(model.to(self.device), (example.to(self.device),))
        return prepare_qat_pt2e(exported.module(), x86.X86InductorQuantizer().set_global(config))

    def training_step(self, model: nn.Module, example: Tensor) -> Callable[..., Tensor]:
        prepared = self.placed(self.with_fake_quantization(model, example))
        optimizer = torch.optim.SGD(prepared.parameters(), 0.01, momentum=0.9)

        def step(x: Tensor, labels: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(prepared(x), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def prepare(self) -> dict[str, Any]:
        torch.backends.cudnn.benchmark = True
        torch._inductor.config.freezing = self.name != "qat"
        model, inputs = networks.make(self.name, self.options.small)
        self.inputs = [self.arranged(x) for x in inputs]
        if self.name == "qat":
            self.call = self.training_step(model, inputs[0])
        else:
            self.call = torch.no_grad()(self.placed(model))
        for _ in range(WARM_RUNS):
            self.host_to_host()
        return {}

    def host_to_host(self) -> float:
        start = time.perf_counter()
        self.call(*(x.to(self.device, non_blocking=True) for x in self.inputs)).cpu()
        return 1e3 * (time.perf_counter() - start)

    def time(self) -> dict[str, Any]:
        result = {"ms": median_ms(self.host_to_host, self.options.seconds)}
        if self.device != "cuda" or self.name == "qat":
            return result
        inputs = [x.to(self.device) for x in self.inputs]
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def on_device() -> float:
            """Calls follow each other without a wait, which hides Python's share."""
            start.record()
            for _ in range(QUEUED_RUNS):
                self.call(*inputs)
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / QUEUED_RUNS

        return result | {"device_ms": median_ms(on_device, self.options.seconds)}
