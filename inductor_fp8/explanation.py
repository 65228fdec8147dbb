"""`fp8.explain`: what conversion and compilation do to each layer of a model."""

import copy
import functools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from . import notes
from .conversion import convert
from .layout import GROUP, PER_ROW, PER_TENSOR
from .modules import Linear
from .modules.selection import Layer, float_layers

_BLOCK_NAMES: dict[tuple[int, ...], str] = {PER_ROW: "row", PER_TENSOR: "tensor", GROUP: "1x128"}


@dataclass
class Row:
    name: str
    shape: Sequence[int] | None = None
    """The weight's, as [N, K]. None for a module that is only listed for what the compiler did in it."""
    scheme: str = ""
    """The scales of the input and the weight, if the layer is converted."""
    skipped: str = ""
    """Why it is not."""
    error: float | None = None
    """The norm of its result's error over that of the result, from the same input. None if it was not called."""
    kernels: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)


@dataclass
class Report:
    rows: list[Row]
    is_estimated: bool
    """Whether the original weights were gone, so that each error joins the input's with the weight's as recorded."""

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def __repr__(self) -> str:
        from tabulate import tabulate

        cells = [
            (
                row.name or "(model)",
                "x".join(map(str, row.shape or ())),
                row.scheme or (row.skipped and f"skipped: {row.skipped}"),
                "" if row.error is None else f"{'~' * self.is_estimated}{row.error:.1%}",
                *(", ".join(dict.fromkeys(words)) for words in (row.kernels, row.fused, row.declined)),
            )
            for row in self.rows
        ]
        headers = ("layer", "N x K", "input, weight scales", "error", "kernel", "fused", "takeover declined")
        return tabulate(cells, headers, disable_numparse=True)


def _describe(layer: Linear) -> str:
    weight_block, input_block, *_ = layer.scheme
    names = [block and _BLOCK_NAMES.get((*block,), "x".join(map(str, block))) for block in (input_block, weight_block)]
    return f"{'static' if layer.input_scale is not None else names[0] or 'unquantized'}, {names[1]}"


def _rows(model: nn.Module) -> Iterator[Row]:
    skipped = {layer.module: layer for layer in float_layers(model)}
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            yield Row(name, (module.out_features, module.in_features), _describe(module))
        elif module in skipped:
            reason = getattr(module, "fp8_skip_reason", "it has not been through convert")
            yield Row(name, getattr(skipped[module].weight, "shape", None), skipped=reason)
        else:
            yield Row(name)


def _measure(row: Row, original: Layer | None, layer: Linear, args: Any, kwargs: Any, result: Tensor) -> None:
    weight = original.weight if original else layer.weight.T if layer.is_transposed else layer.weight
    x = args[0] if args else kwargs["input"]
    exact = F.linear(x.float(), weight.float(), None if layer.bias is None else layer.bias.float())
    error = ((result.float() - exact).norm() / exact.norm()).nan_to_num(0.0 if result.isfinite().all() else math.nan)
    row.error = max(math.hypot(error.item(), 0 if original else layer.weight_error or 0), row.error or 0)


def _name_in(expression: str, rows: dict[str, Row]) -> str:
    """Dynamo writes `L['model']._modules['layers'][0].up` and the like."""
    words = [word for word in re.findall(r"[\w-]+", expression) if word != "_modules"]
    return next((name for start in range(1, len(words)) if (name := ".".join(words[start:])) in rows), "")


def _add_notes(rows: dict[str, Row], collected: Sequence[notes.Note]) -> None:
    for note in collected:
        names = [_name_in(expression, rows) for expression in note.layers]
        for name in names:
            beside = [f"with {other.rpartition('.')[2]}" for other in names if other != name]
            rows[name].kernels += [note.kernel] * bool(note.kernel)
            rows[name].fused += [*beside, *note.fused]
            rows[name].declined += [note.declined] * bool(note.declined)


def _call_on_copies(function: Any, *arguments: Any) -> None:
    """A cache among them would grow. A tensor that has a history cannot be copied."""
    args, kwargs = copy.deepcopy(tree_map_only(Tensor, Tensor.detach, arguments))
    function(*args, **kwargs)


@torch.no_grad()
def explain(model: nn.Module, *inputs: Any, **keyword_inputs: Any) -> Report:
    """Run `model` on the inputs, eagerly and compiled, and report on each layer. Print the result for a table.

    A model that has no FP8 layer yet is left as it is, and the report is on a copy that `convert` has been through.
    """
    model, originals = getattr(model, "_orig_mod", model), {}
    is_converted = any(isinstance(module, Linear) for module in model.modules())
    if not is_converted:
        originals = {".".join(filter(None, (x.name, x.weight_name[:-7]))): x for x in float_layers(model)}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fp8.convert found no layer")
            model = convert(copy.deepcopy(model))
    rows = {row.name: row for row in _rows(model)}
    hooks = [
        layer.register_forward_hook(functools.partial(_measure, rows[name], originals.get(name)), with_kwargs=True)
        for name, layer in model.named_modules()
        if isinstance(layer, Linear)
    ]
    try:
        _call_on_copies(model, inputs, keyword_inputs)
    finally:
        for hook in hooks:
            hook.remove()

    def run(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    run.__code__ = run.__code__.replace()  # Dynamo keeps its graphs by code object
    options: Any = {"fx_graph_cache": False, "fx_graph_remote_cache": False}  # a cached graph leaves no notes
    with notes.collect() as collected:
        _call_on_copies(torch.compile(run, dynamic=False, options=options), inputs, keyword_inputs)
    _add_notes(rows, collected)
    return Report(
        [row for row in rows.values() if row.shape or row.skipped or row.kernels or row.declined], is_converted
    )
