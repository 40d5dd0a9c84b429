"""One turn of PyTorch for training.py, in a process of its own so that its peak memory is too.

Usage: training_peer.py FOLDER SETTINGS, the latter in JSON. Its last line of output is JSON.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn


def peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def main() -> None:
    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    torch.set_num_threads(settings["threads"])
    model = torch.load(folder / "module.pt", weights_only=False)
    model.to(memory_format=torch.channels_last)
    with np.load(folder / "data.npz") as arrays:
        columns = [channels_last(torch.from_numpy(array)) for array in arrays.values()]
    batches = list(zip(*(column.split(settings["batch"]) for column in columns), strict=True))
    has_dropout = any(isinstance(layer, nn.Dropout) and layer.p for layer in model.modules())
    if settings["peer"] == "torchao":
        import torchao_peer  # here, or it would add to the other peers' memory

        model = torchao_peer.prepared_to_train(model, batches[0][0])
    optimizer = torch.optim.SGD(model.parameters(), fused=True, **settings["sgd"])

    def loss_of(*batch: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(*batch[:-1]), batch[-1])

    forward = torch.compile(loss_of) if settings["peer"] == "compile" else loss_of
    times_ms, losses = [], []
    for step in range(settings["steps"]):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = forward(*batches[step % len(batches)])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times_ms.append(1e3 * (time.perf_counter() - start))
    result = {"times_ms": times_ms, "first_loss": losses[0], "has_dropout": has_dropout}
    print(json.dumps(result | {"peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
