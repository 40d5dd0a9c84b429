"""torchao's PT2E flow with its x86 quantizer, whose conventions are taper's default."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


def quantizer(
    trains: bool, weight_bits: int = 8, dynamic: bool = False
) -> x86.X86InductorQuantizer:
    config = x86.get_default_x86_inductor_quantization_config(is_qat=trains, is_dynamic=dynamic)
    if weight_bits == 4:
        weight = dataclasses.replace(config.weight, quant_min=-7, quant_max=7)
        config = dataclasses.replace(config, weight=weight)
    return x86.X86InductorQuantizer().set_global(config)


def exported(model: nn.Module, example: Tensor) -> nn.Module:
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model, (example,), dynamic_shapes=shapes).module()


def calibrated(
    exported_module: nn.Module, batches: Iterable[Sequence[Tensor]], weight_bits: int, dynamic: bool
) -> torch.fx.GraphModule:
    prepared = quantize_pt2e.prepare_pt2e(exported_module, quantizer(False, weight_bits, dynamic))
    with torch.no_grad():
        for inputs in batches:
            prepared(*inputs)
    return quantize_pt2e.convert_pt2e(prepared)


def prepared_to_train(model: nn.Module, example: Tensor, weight_bits: int = 8) -> nn.Module:
    module = exported(model.train(), example)
    return quantize_pt2e.prepare_qat_pt2e(module, quantizer(True, weight_bits))


def trained(
    model: nn.Module, batches: list[tuple[Tensor, Tensor]], weight_bits: int, rate: float
) -> nn.Module:
    """Adam at a cosine rate. Batch norms freeze at two thirds, and observers at five sixths."""
    prepared = prepared_to_train(model, batches[0][0], weight_bits)
    optimizer = torch.optim.Adam(prepared.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for step, (x, labels) in enumerate(batches):
        if step == len(batches) * 2 // 3:
            pt2e.move_exported_model_to_eval(prepared)
        if step == len(batches) * 5 // 6:
            prepared.apply(pt2e.disable_observer)
        loss = nn.functional.cross_entropy(prepared(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return quantize_pt2e.convert_pt2e(prepared)


def logits_of(model: nn.Module, batches: Iterable[Tensor]) -> Tensor:
    with torch.no_grad():
        return torch.cat([model(batch) for batch in batches])
