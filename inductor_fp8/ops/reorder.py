"""The ad-reordering operators, with FBGEMM's arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..device import Gpu, gpu_of
from ..formats import INTEGER_DTYPES
from ..reordering import Offsets, Reordering
from .checks import check_device, check_dtype
from .gradients import differentiate
from .library import Function, define, define_composite

Parsed = tuple[Tensor, Offsets, Reordering]
PARSERS: dict[Any, tuple[Callable[..., Parsed], Callable[..., tuple[Any, Offsets]]]] = {}
"""For each operator, what `_define` was given."""


def reference(values: Tensor, offsets: Offsets, plan: Reordering) -> Tensor:
    """Whatever the offsets say, every output row is a row of `values` or zeros."""
    if 0 in (plan.tables, plan.requests, values.numel()):
        return values.new_zeros((plan.rows, *values.shape[1:]))

    def position(table: Tensor | None, slot: Tensor) -> Tensor:
        return slot if table is None else table[slot.clamp(0, table.shape[0] - 1)].long()

    table, request = (torch.arange(size, device=values.device) for size in (plan.tables, plan.requests))
    first_ad, ads = offsets.batch[:-1].long(), offsets.batch.long().diff()
    if plan.is_broadcast:
        slot, slots = plan.tables * request + table[:, None], torch.ones_like(ads)
    else:
        slot, slots = plan.tables * first_ad + table[:, None] * ads, ads
    source = position(offsets.source, slot).flatten()
    length = position(offsets.source, slot + slots).flatten() - source
    target_slots = torch.cat(
        [(table[:, None] * plan.table_stride + first_ad).flatten(), table[-1:] * plan.table_stride + plan.table_stride]
    )
    bounds = position(offsets.target, target_slots).clamp(0, plan.rows).cummax(0).values
    bounds = torch.nn.functional.pad(bounds[1:], (1, 0))

    # The rows after the last segment form one more, with nothing to copy.
    spans = bounds.diff(append=bounds.new_full((1,), plan.rows))
    segment = torch.repeat_interleave(spans, output_size=plan.rows)
    within = torch.arange(plan.rows, device=values.device) - bounds[segment]
    length = torch.nn.functional.pad(length, (0, 1))[segment]
    if plan.is_broadcast:
        within = within % length.clamp(min=1)
    row = torch.nn.functional.pad(source, (0, 1))[segment] + within
    missing = (within >= length) | (row < 0) | (row >= values.shape[0])
    moved = values.view(INTEGER_DTYPES[values.itemsize]).index_select(0, row.clamp(0, values.shape[0] - 1))
    return moved.masked_fill(missing.view(-1, *[1] * (values.dim() - 1)), 0).view(values.dtype)


def _check_tensor(name: str, x: Tensor, dims: int, device: torch.device) -> None:
    check_device(name, x, device)
    if x.dim() != dims:
        raise ValueError(f"`{name}` must have {dims} dim{'s' * (dims > 1)}, but has shape {tuple(x.shape)}.")
    if x.itemsize > 8:
        raise TypeError(f"`{name}` is {x.dtype}, which is wider than 8 bytes. View it as a narrower dtype.")


def _count_slots(name: str, offsets: Tensor, device: torch.device) -> int:
    check_dtype(name, offsets.dtype, (torch.int32, torch.int64))
    _check_tensor(name, offsets, 1, device)
    if offsets.shape[0] == 0:
        raise ValueError(f"`{name}` is empty. Offsets start with a 0, even if there is nothing after it.")
    return offsets.shape[0] - 1


def _count_tables(name: str, slots: int, each: int, unit: str) -> int:
    if each < 0 or (slots % each if each != 0 else slots) != 0:
        raise ValueError(f"`{name}` describes {slots} lists, which is not a whole number of tables of {each} {unit}.")
    return slots // each if each != 0 else 0


def _table_stride(ads: int, max_batch_size: int, is_broadcast: bool) -> int:
    if max_batch_size != 0 and (max_batch_size < ads or is_broadcast):
        raise ValueError(
            f"`max_batch_size` is {max_batch_size}. It must be 0, or at least the {ads} ads and without broadcast."
        )
    return max_batch_size if max_batch_size != 0 else ads


def _parse_lengths(lengths: Tensor, batch_offsets: Tensor, ads: int, is_broadcast: bool, max_batch_size: int) -> Parsed:
    _check_tensor("cat_ad_lengths", lengths, 1, lengths.device)
    requests = _count_slots("batch_offsets", batch_offsets, lengths.device)
    tables = _count_tables(
        "cat_ad_lengths", lengths.shape[0], *((requests, "requests") if is_broadcast else (ads, "ads"))
    )
    stride = _table_stride(ads, max_batch_size, is_broadcast)
    return (
        lengths,
        Offsets(batch_offsets, None, None),
        Reordering(tables, requests, stride, is_broadcast, tables * stride),
    )


def _parse_values(
    name: str,
    dims: int,
    source: Tensor,
    values: Tensor,
    target: Tensor,
    batch_offsets: Tensor,
    ads: int,
    is_broadcast: bool = False,
    rows: int = -1,
    max_batch_size: int = 0,
) -> Parsed:
    offsets_name = "cat_ad_offsets" if dims == 1 else f"{name}_offsets"
    _check_tensor(name, values, dims, values.device)
    requests = _count_slots("batch_offsets", batch_offsets, values.device)
    stride = _table_stride(ads, max_batch_size, is_broadcast)
    target_slots = _count_slots(f"reordered_{offsets_name}", target, values.device)
    tables = _count_tables(f"reordered_{offsets_name}", target_slots, stride, "ads")
    slots, expected = _count_slots(offsets_name, source, values.device), tables * (requests if is_broadcast else ads)
    if stride != 0 and slots != expected:
        raise ValueError(
            f"`{offsets_name}` describes {slots} lists, but {tables} tables {'with' if is_broadcast else 'without'} "
            f"broadcast need {expected}."
        )
    if is_broadcast and rows < 0:
        raise ValueError(f"With broadcast, `num_indices_after_broadcast` must be the output's length, but is {rows}.")
    rows = rows if is_broadcast else values.shape[0]
    return values, Offsets(batch_offsets, source, target), Reordering(tables, requests, stride, is_broadcast, rows)


parse_indices = functools.partial(_parse_values, "cat_ad_indices", 1)


def _gpu_for_kernel(values: Tensor, plan: Reordering) -> Gpu | None:
    return None if 0 in (plan.tables, plan.requests, plan.rows, values.numel()) else gpu_of(values.device)


def _fake(parse: Callable[..., Parsed], *args: Any) -> Tensor:
    values, _, plan = parse(*args)
    return values.new_empty((plan.rows, *values.shape[1:]))


def _define(schema: str, parse: Callable[..., Parsed], pick: Callable[..., tuple[Tensor, Offsets]]) -> Any:
    """`parse` checks and interprets the arguments. `pick` only finds the tensors among them, on every call."""

    def prepare(*args: Any) -> Function:
        values, offsets, plan = parse(*args)
        if (gpu := _gpu_for_kernel(values, plan)) is None:
            return lambda *args: reference(*pick(*args), plan)
        from ..kernels.reorder_plan import prepare_reorder

        reorder = prepare_reorder(values, offsets, plan, gpu)
        return lambda *args: reorder(*pick(*args))

    operator = define(schema, check=lambda *args: None, prepare=prepare, fake=functools.partial(_fake, parse))
    differentiate(operator)
    PARSERS[operator] = parse, pick
    return operator


def _pick_values(source: Tensor, values: Tensor, target: Tensor, batch: Tensor, *_: object) -> tuple[Tensor, Offsets]:
    return values, Offsets(batch, source, target)


lengths = _define(
    "reorder_batched_ad_lengths(Tensor cat_ad_lengths, Tensor batch_offsets, SymInt num_ads_in_batch,"
    " bool broadcast_lengths=False, SymInt max_batch_size=0) -> Tensor",
    _parse_lengths,
    lambda lengths, batch, *_: (lengths, Offsets(batch, None, None)),
)
indices = _define(
    "reorder_batched_ad_indices(Tensor cat_ad_offsets, Tensor cat_ad_indices, Tensor reordered_cat_ad_offsets,"
    " Tensor batch_offsets, SymInt num_ads_in_batch, bool broadcast_indices=False,"
    " SymInt num_indices_after_broadcast=-1, SymInt max_batch_size=0) -> Tensor",
    parse_indices,
    _pick_values,
)
sequence_embeddings = _define(
    "reorder_batched_sequence_embeddings(Tensor cat_sequence_embeddings_offsets, Tensor cat_sequence_embeddings,"
    " Tensor reordered_cat_sequence_embeddings_offsets, Tensor batch_offsets, SymInt num_items_in_batch) -> Tensor",
    functools.partial(_parse_values, "cat_sequence_embeddings", 2),
    _pick_values,
)


def _parse_parts(source: Tensor, parts: list[Tensor], *rest: Any) -> Parsed:
    joined = parts[0].new_empty(()).expand(sum(part.shape[0] for part in parts))  # only its size is read
    return parse_indices(source, joined, *rest)


def _prepare_parts(*args: Any) -> Function:
    values, offsets, plan = _parse_parts(*args)
    if (gpu := _gpu_for_kernel(values, plan)) is None or not all(part.is_contiguous() for part in args[1]):
        return lambda source, parts, *rest: indices(source, torch.cat(parts), *rest)
    from ..kernels.parts import locate_parts
    from ..kernels.reorder_plan import prepare_reorder

    reorder = prepare_reorder(torch.empty_like(values, device="meta"), offsets, plan, gpu)
    first = next(index for index, part in enumerate(args[1]) if len(part))
    return lambda source, parts, target, batch, *_: reorder(
        parts[first], Offsets(batch, source, target), locate_parts(parts, parts[first])
    )


indices_in_parts = define(
    "_reorder_parts(Tensor source, Tensor[] parts, Tensor target, Tensor batch_offsets, SymInt ads, bool is_broadcast,"
    " SymInt rows, SymInt max_batch_size) -> Tensor",
    check=lambda *args: None,
    prepare=_prepare_parts,
    fake=functools.partial(_fake, _parse_parts),
)


def _cat_and_reorder(
    source: Tensor,
    parts: list[Tensor],
    target: Tensor,
    batch_offsets: Tensor,
    ads: int,
    is_broadcast: bool,
    rows: int,
    pinned_memory: bool = False,
    max_batch_size: int = 0,
) -> Tensor:
    kinds = {(x.dtype, x.device, x.dim()) for x in parts}
    if len(parts) != batch_offsets.numel() - 1 or len(kinds) != 1 or parts[0].dim() != 1:
        raise ValueError(
            f"`cat_ad_indices` must be one tensor for each of the {batch_offsets.numel() - 1} requests, at least one, "
            "all of one dim and one dtype, and on one device."
        )
    if not is_broadcast and rows != (count := sum(x.shape[0] for x in parts)):
        raise ValueError(f"`total_num_indices` is {rows}, but without broadcast it must be {count}.")
    rest = target, batch_offsets, ads, is_broadcast, rows, max_batch_size
    if gpu_of(parts[0].device) is not None and not any(x.requires_grad for x in parts):
        return indices_in_parts(source, parts, *rest)
    result = indices(source, torch.cat(parts), *rest)
    return result.pin_memory() if pinned_memory and result.is_cpu else result


cat_indices = define_composite(
    "cat_reorder_batched_ad_indices(Tensor cat_ad_offsets, Tensor[] cat_ad_indices, Tensor reordered_cat_ad_offsets,"
    " Tensor batch_offsets, SymInt num_ads_in_batch, bool broadcast_indices, SymInt total_num_indices,"
    " bool pinned_memory=False, SymInt max_batch_size=0) -> Tensor",
    _cat_and_reorder,
)
