"""torch.compile(model, backend="taper"). Dynamo hands over each graph that it captures, with the
parameters among its arguments. It guards their dtypes, strides and fixed sizes, and torch's modes.
"""

import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from taper._errors import Error, UnsupportedError, note
from taper._model import run_options
from taper._subgraph import Compiled, Signature, refuse_call
from taper._watch import stamp_of

Runner = Callable[..., Sequence[Any]]

MOST_VARIANTS = 8  # of one graph, as in Dynamo's own limit on recompilations

# torch.export changes global state while it traces.
exporting = threading.RLock()
os.register_at_fork(
    before=exporting.acquire, after_in_parent=exporting.release, after_in_child=exporting.release
)


@dataclass
class Variant:
    run: Runner
    frozen: list[torch.Tensor]  # held, so that no other tensor gets the id of one
    stamps: list[tuple[int, int]]


class Graph:
    """One of Dynamo's graphs. It is compiled when it is called, since Dynamo is still tracing when
    it is made: once for each value of the arguments that the compiled code takes for constants."""

    def __init__(
        self, module: torch.fx.GraphModule, signature: Signature, options: dict[str, Any]
    ) -> None:
        self.module, self.signature, self.options = module, signature, options
        self.variants: dict[Hashable, Variant] = {}
        self.overflowed = False

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if torch.autograd.forward_ad._current_level >= 0:  # Dynamo has no guard for this
            tell_eager("forward-mode gradients are needed")
            return self.module(*arguments)
        run = self.runner(arguments, None)
        try:
            return run(*arguments)
        except Error as error:
            if isinstance(run, Compiled) and run.has_sizes_from_data:
                outputs = self.module(*arguments)  # which raises, if the fault is the data's
                tell_eager(error)
                return outputs
            if not (self.signature.dynamic and isinstance(run, Compiled)):
                raise
        # The export may have assumed more of the sizes than Dynamo did. Other errors come again.
        shapes = tuple(arguments[index].shape for index in self.signature.dynamic)
        return self.runner(arguments, shapes)(*arguments)

    def runner(self, arguments: Sequence[Any], shapes: Hashable) -> Runner:
        frozen = [arguments[index] for index in self.signature.frozen]
        key = (shapes, *map(id, frozen), *self.signature.constants_in(arguments))
        stamps = list(map(stamp_of, frozen))
        variant = self.variants.get(key)
        if variant and variant.stamps == stamps:
            return variant.run
        with exporting:
            variant = self.variants.get(key)
            if not variant and len(self.variants) >= MOST_VARIANTS:
                if not self.overflowed:
                    tell_eager(f"it was compiled for {MOST_VARIANTS} other sets of constants")
                self.overflowed = True
                return self.module
            if not variant or variant.stamps != stamps:
                run = self.compile(arguments, dynamic=shapes is None)
                variant = self.variants[key] = Variant(run, frozen, stamps)
            return variant.run

    def compile(self, arguments: Sequence[Any], dynamic: bool) -> Runner:
        try:
            return Compiled(self.module, self.signature, arguments, dynamic, self.options)
        except UnsupportedError as error:
            tell_eager(error)
        except (Error, Warning, OSError, MemoryError):
            raise
        except Exception as error:  # torch.export fails in many ways
            cause = str(error).strip().partition("\n")[0]
            tell_eager(f"its export failed with {type(error).__name__}: {cause}")
        return self.module


def tell_eager(reason: object) -> None:
    note(f"a graph runs in eager PyTorch, and not in taper: {reason}")


def compile_graph(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
) -> Runner:
    """The options are those of `load`, and `freezing`."""
    options = dict(options or {})
    freezing = bool(options.pop("freezing", False))
    run_options(options)  # so that a slip is an error, and no reason to run in eager
    try:
        refuse_call(module, examples)
    except UnsupportedError as error:
        tell_eager(error)
        return module.forward
    return Graph(module, Signature(module, examples, freezing), options)
