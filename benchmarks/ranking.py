"""Cases for the packed formats, the reorder operators and `bias_add`."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import inductor_fp8 as fp8
from inductor_fp8.ops import pack, reorder, unpack
from inductor_fp8.packed_format import buckets_for_packing, buckets_for_unpacking, hfp8

from .case import Case, Function, compiled, every_interface, has_peer

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
Shape = tuple[int, ...]

PACKED: list[tuple[Shape, int | None, torch.dtype]] = [
    (((1 << 26) + 100,), 256, FP32),
    (((1 << 26) + 100,), 256, BF16),
    ((8192, 4000), 256, BF16),
    ((262144, 256), None, FP32),
    ((16, 1 << 20), None, BF16),
    ((1 << 24,), 32, BF16),
    ((64, 500000), 1024, FP16),
    ((300001, 100), None, BF16),
    ((4096, 12000), None, BF16),
    ((20011, 1001), 128, BF16),
]
# Requests, tables, ads in a request, mean values in a list, dtype, kind.
REORDERS = [
    (64, 100, 100, 50, BF16, ""),
    (64, 100, 100, 50, torch.int64, ""),
    (64, 100, 100, 50, BF16, "broadcast"),
    (64, 100, 100, 50, BF16, "one long table"),
    (4, 50, 1000, 100, BF16, ""),
    (8192, 1, 20, 100, torch.int32, ""),
    (8, 300, 500, 20, torch.int32, "broadcast"),
    (2048, 40, 10, 8, torch.int64, ""),
    (2048, 40, 10, 8, torch.int64, "broadcast"),
    (4096, 100, 4, 5, torch.int64, ""),
    (300, 70, 25, 30, torch.int32, ""),
    (1000, 30, 40, 14, torch.int64, ""),
    (48, 60, 100, 40, torch.int64, "in parts"),
]


def _name(x: Any) -> str:
    return "x".join(map(str, x)) if isinstance(x, tuple) else str(x).removeprefix("torch.")


def _candidates(ours: Function, fbgemm: Function | None, device: str = "cuda") -> dict[str, Function]:
    candidates = every_interface(ours) if device == "cuda" else {"ours eager": ours}
    return candidates | ({"FBGEMM": fbgemm} if fbgemm and has_peer("fbgemm_gpu") else {})


def packed_cases(shape: Shape, row_dim: int | None, dtype: torch.dtype, **options: Any) -> Iterator[Case]:
    width, code = shape[-1], {FP32: 0, FP16: 1, BF16: 5}[dtype]
    buckets, theirs = buckets_for_packing(width, row_dim), torch.ops.fbgemm
    moved = torch.Size(shape[:-1]).numel() * (width * dtype.itemsize + buckets.row_bytes)
    name = f"{_name(shape)} {_name(dtype)}, {f'row_dim {row_dim}' if row_dim else 'rowwise'}"
    packers: tuple[Function, Function] = (fp8.pack_rowwise, lambda x: theirs.FloatToFP8RowwiseQuantized(x, True))
    unpackers: tuple[Function, Function] = (
        lambda packed: fp8.unpack_rowwise(packed, out_dtype=dtype),
        lambda packed: theirs.FP8RowwiseQuantizedToFloat(packed, True, code),
    )
    if row_dim:
        packers = (
            lambda x: fp8.pack_padded(x, True, row_dim),
            lambda x: theirs.FloatToPaddedFP8RowwiseQuantized(x, True, row_dim),
        )
        unpackers = (
            lambda packed: fp8.unpack_padded(packed, True, row_dim, output_last_dim=width, out_dtype=dtype),
            lambda packed: theirs.PaddedFP8RowwiseQuantizedToFloat(packed, True, row_dim, width, code),
        )

    def floats() -> tuple[Tensor]:
        return (torch.randn(shape, device="cuda", dtype=dtype),)

    def unpacked(packed: Tensor) -> Tensor:
        return unpack.reference(packed, hfp8(True), buckets_for_unpacking(buckets.row_bytes, row_dim, width), dtype)

    packed = functools.partial(pack.reference, forward=True, row_dim=row_dim)
    yield Case(f"pack {name}", floats, lambda: _candidates(*packers), packed, 0, moved, **options)
    yield Case(
        f"unpack {name}",
        lambda: (packers[0](*floats()),),
        lambda: _candidates(*unpackers),
        unpacked,
        0,
        moved,
        **options,
    )


def reorder_case(
    requests: int, tables: int, ads: int, mean: int, dtype: torch.dtype, kind: str, device: str = "cuda", **options: Any
) -> Case:
    is_broadcast, is_in_parts = kind == "broadcast", kind == "in parts"
    lengths = torch.randint(0, 2 * mean, (requests, tables, 1 if is_broadcast else ads), generator=torch.manual_seed(0))
    if kind == "one long table":
        lengths[:, 1:] //= 4
        lengths[:, 0] *= 60
    reordered = lengths.expand(-1, -1, ads).transpose(0, 1)
    source, target = (F.pad(x.flatten().cumsum(0), (1, 0)).int() for x in (lengths, reordered))
    count, total, batch = int(source[-1]), int(target[-1]), torch.arange(requests + 1).int() * ads
    rest = requests * ads, is_broadcast, total if is_broadcast or is_in_parts else -1

    def inputs() -> tuple[Any, ...]:
        values = torch.randint(1, 99, (count,), device=device).to(dtype)
        parts = [part.clone() for part in values.split(lengths.sum((1, 2)).tolist())] if is_in_parts else values
        return source.to(device), parts, target.to(device), batch.to(device), *rest

    def candidates() -> dict[str, Function]:
        return _candidates(
            fp8.cat_reorder_batched_ad_indices if is_in_parts else fp8.reorder_batched_ad_indices, theirs, device
        )

    def joined(source: Tensor, values: Any, *rest: Any) -> tuple[Any, ...]:
        return source, torch.cat(values) if is_in_parts else values, *rest

    def theirs(*args: Any) -> Tensor:  # FBGEMM's cat_reorder has no CUDA kernel
        return torch.ops.fbgemm.reorder_batched_ad_indices(*joined(*args))

    def expected(*args: Any) -> Tensor:
        return reorder.reference(*reorder.parse_indices(*joined(*args)))

    name = f"reorder {requests} requests, {tables} tables, {ads} ads, {mean} {_name(dtype)} {kind}".strip()
    return Case(name, inputs, candidates, expected, 0, (count + total) * dtype.itemsize, **options)


def bias_case(shape: Shape, dim: int, skipped: int = 0, **options: Any) -> Case:
    def inputs() -> tuple[Tensor, Tensor]:
        x = torch.randn(shape, device="cuda", dtype=FP16)[..., skipped:]
        return x, torch.randn(x.shape[dim], device="cuda", dtype=FP16)

    def plain(x: Tensor, bias: Tensor) -> Tensor:
        return x + bias.view(-1, *[1] * (x.dim() - 1 - dim))

    def candidates() -> dict[str, Function]:
        ours = _candidates(functools.partial(fp8.bias_add, dim=dim), None)
        return ours | {"torch eager": plain, "torch compiled": compiled(plain)}

    name = f"bias_add {_name(shape)} float16, dim {dim}{f', from column {skipped}' if skipped else ''}"
    return Case(name, inputs, candidates, plain, 0, 4 * torch.Size(shape).numel(), **options)


def packed() -> Iterator[Case]:
    for case in PACKED:
        yield from packed_cases(*case)


def reorders() -> list[Case]:
    return [reorder_case(*case) for case in REORDERS]


def reorders_on_cpu() -> list[Case]:
    return [reorder_case(16, 20, 100, 50, torch.int64, kind, "cpu", host_calls=2) for kind in ("", "broadcast")]


def bias() -> list[Case]:
    return [
        bias_case((16384, 4096), 1),
        bias_case((16384, 1001), 1),
        bias_case((64, 256, 55, 55), 1),
        bias_case((16384, 4097), 1, 1),
    ]


def launch_cost() -> list[Case]:
    return [
        *packed_cases((4096,), 256, FP32, host_calls=200),
        reorder_case(2, 4, 8, 5, torch.int64, "", host_calls=200),
        bias_case((16, 256), 1, host_calls=200),
    ]
