"""Checks that every rank runs, each against the result of one process.

python -m support.ranks DEVICE BACKEND RANKS FOLDER
"""

import copy
import datetime
import itertools
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch._inductor.compile_fx  # before the fork, so that it is imported once
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.pytorch_utils import Conv1D

import inductor_fp8 as fp8

ROW, TENSOR, GROUP, TILE = (1, -1), (-1, -1), (1, 128), (128, 128)
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def plain(x):
    """The whole tensor, and FP8 as its bytes."""
    if not isinstance(x, DTensor):
        return x.view(torch.uint8) if x.itemsize == 1 else x
    shard = plain(x.to_local())
    return DTensor.from_local(shard, x.device_mesh, x.placements, shape=x.shape, stride=x.stride()).full_tensor()


def assert_same(actual, expected):
    torch.testing.assert_close(plain(actual), plain(expected), rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, tolerance=None):
    """Sums differ in order, which can tip the next layer's rounding. Other input scales would be about 0.03 off."""
    actual = plain(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    assert error < (tolerance or (0.015 if expected.is_cuda else 2e-3)), error


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name])


def place(x, mesh, *dims):
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return distribute_tensor(x.detach(), mesh, placements, src_data_rank=None).requires_grad_(x.requires_grad)


def varied(mesh, *shape):
    """Values whose blocks have very different scales."""
    return (torch.randn(shape) * torch.randn(shape).exp()).to(mesh.device_type)


def mlp(mesh, hidden=512, dtype=torch.float32, **scheme):
    model = nn.Sequential(nn.Linear(256, hidden), nn.SiLU(), nn.Linear(hidden, 256))
    for layer in model[::2]:
        layer.weight.data *= torch.randn_like(layer.weight).exp()
        layer.bias.data.normal_()
    return fp8.convert(model.to(mesh.device_type, dtype), **scheme)


def parallel(model, mesh, is_even=True):
    plan = {"0": ColwiseParallel(use_local_output=is_even), "2": RowwiseParallel()}
    return parallelize_module(copy.deepcopy(model), mesh, plan)


def assert_same_training(sharded, model, x, tolerance=None):
    results = []
    for each in (sharded, model):
        leaf = x.clone().requires_grad_()
        y = each(leaf)
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        results.append((y, *torch.autograd.grad(y.square().sum(), [leaf, *trained])))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, tolerance)


@check
def quantizing_gives_the_same_bytes(mesh, folder):
    shapes = ((256, 512), (131, 300), (3, 5, 384), (1, 1), (300,))
    for shape, block in itertools.product(shapes, (ROW, TENSOR, GROUP, TILE, (-1, 1))):
        x = varied(mesh, *shape)
        q, scale = fp8.quantize(x, block, amax_cap=30.0)
        for dim in range(x.dim()):
            sharded = fp8.quantize(place(x, mesh, dim), block, amax_cap=30.0)
            assert_same(sharded[0], q)
            assert_same(sharded[1], scale)
            assert_same(fp8.dequantize(*sharded, block), fp8.dequantize(q, scale, block))
            assert_same(fp8.quantize(place(x, mesh, dim), block, scale=place(scale, mesh, 0))[0], q)
    assert_same(fp8.quantize(place(x, mesh, 0), scale=0.5)[0], fp8.quantize(x, scale=0.5)[0])


@check
def a_nan_reaches_its_whole_row(mesh, folder):
    x = varied(mesh, 3, 8)
    x[0, 0] = x[1, -1] = -torch.nan
    assert_same(fp8.quantize(place(x, mesh, 1))[1], fp8.quantize(x)[1])


@check
def products_take_any_placement(mesh, folder):
    for (n, k), (block_a, block_b) in itertools.product(((256, 256), (131, 301)), ((ROW, TENSOR), (GROUP, TILE))):
        (a, scale_a), (b, scale_b) = (
            fp8.quantize(varied(mesh, 5, k), block_a),
            fp8.quantize(varied(mesh, n, k), block_b),
        )
        bias, options = 30 * varied(mesh, n), {"block_a": block_a, "block_b": block_b, "out_dtype": torch.float32}
        expected = fp8.scaled_mm(a, b, scale_a, scale_b, bias, **options)
        for dim_a, dim_b in itertools.product((None, 0, 1), repeat=2):
            dims = (dim_a, dim_b, dim_a, None, 0)
            sharded = (place(x, mesh, dim) for x, dim in zip((a, b, scale_a, scale_b, bias), dims, strict=True))
            assert_near(fp8.scaled_mm(*sharded, **options), expected)


@check
def a_mesh_may_have_two_dims(mesh, folder):
    grid = init_device_mesh(mesh.device_type, (2, mesh.size() // 2) if mesh.size() > 1 else (1, 1))
    x, (weight, scale), bias = varied(mesh, 5, 301), fp8.quantize(varied(mesh, 131, 301), TILE), varied(mesh, 131)
    expected = fp8.linear(x, weight, scale, bias, weight_block=TILE)
    for dims in ((None, 1), (0, 1), (1, 1), (1, 0)):
        others = (place(each, grid, None, None) for each in (scale, bias))
        assert_near(
            fp8.linear(place(x, grid, 0, None), place(weight, grid, *dims), *others, weight_block=TILE), expected
        )


@check
def softmax_and_bias_add_have_their_gradients(mesh, folder):
    x, bias = varied(mesh, 3, 7, 5).mT.requires_grad_(), varied(mesh, 5).requires_grad_()
    weights = varied(mesh, 3, 5, 7)
    for softmax, dim in itertools.product((fp8.softmax, fp8.log_softmax), range(3)):
        results = []
        for *leaves, grad in (
            (place(x, mesh, dim), place(bias, mesh, None), place(weights, mesh, 0)),
            (x, bias, weights),
        ):
            y = softmax(fp8.bias_add(*leaves, 1), 1)
            results.append((y, *torch.autograd.grad(y, leaves, grad)))
        assert dim == 1 or results[0][0].placements == (Shard(dim),)
        for actual, expected in zip(*results, strict=True):
            assert_near(actual, expected)
    terms = DTensor.from_local(x.detach(), mesh, [Partial()])
    assert_near(fp8.bias_add(terms, place(bias, mesh, 0), 1), fp8.bias_add(x * mesh.size(), bias, 1))


@check
def parallel_layers_keep_their_weights_and_results(mesh, folder):
    schemes = (
        {},
        {"input_block": ROW, "amax_cap": 2.0},
        {"weight_block": TENSOR, "input_block": TENSOR},
        {"weight_block": GROUP, "input_block": None, "weight_dtype": torch.float8_e5m2},
        {"weight_block": TILE, "input_block": GROUP},
    )
    for scheme, hidden in itertools.product(schemes, (512, 384, 301)):
        model = mlp(mesh, hidden, convert_small=True, **scheme)
        sharded = parallel(model, mesh, is_even=hidden % mesh.size() == 0)
        assert_same_state(sharded.state_dict(), model.state_dict())
        assert_same_training(sharded, model, varied(mesh, 2, 3, 256))


@check
def model_code_can_read_a_sharded_weight(mesh, folder):
    model, x = mlp(mesh), varied(mesh, 4, 256)
    weight = parallel(model, mesh)[0].weight
    assert_same(weight + 0, model[0].weight + 0)
    assert_near(place(x, mesh, None) @ weight.T, x @ model[0].weight.T)
    assert "Shard(dim=0)" in repr(weight)


@check
def a_sequence_may_be_sharded_between_layers(mesh, folder):
    model, x = mlp(mesh), varied(mesh, 2, 12, 256)
    plan = {"0": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel(output_layouts=Shard(1))}
    own_x, own_y = (place(each.detach(), mesh, 1).to_local() for each in (x, model(x)))
    with torch.no_grad():
        assert_near(parallelize_module(model, mesh, plan)(own_x), own_y)


@check
def scales_are_sharded_and_only_whole_rows_need_an_exchange(mesh, folder):
    for input_block, collectives in (("auto", 1), (ROW, 2)):
        model = mlp(mesh, dtype=torch.bfloat16, weight_block=TILE, input_block=input_block)
        sharded, x = parallel(model, mesh), varied(mesh, 4, 256).bfloat16()
        assert [layer.weight_scale.placements for layer in sharded[::2]] == [(Shard(0),), (Shard(1),)]
        with CommDebugMode() as counter, torch.no_grad():
            y = sharded(x)
        assert mesh.size() == 1 or counter.get_total_counts() == collectives
        assert_near(y, model(x), 0.015)


@check
def a_static_input_scale_is_kept(mesh, folder):
    model, x = mlp(mesh), varied(mesh, 4, 256)
    model[2].input_scale = x.new_full((1,), 0.003)
    assert_near(parallel(model, mesh)(x), model(x))


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base.requires_grad_(False), nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@check
def adapters_train(mesh, folder):
    first, activation, second = mlp(mesh)
    model = nn.Sequential(Adapted(first), activation, Adapted(second)).to(mesh.device_type)
    plan = {name: ColwiseParallel() for name in ("0.base", "0.up")}
    plan |= {name: RowwiseParallel() for name in ("2.base", "2.down")}
    assert_same_training(parallelize_module(copy.deepcopy(model), mesh, plan), model, varied(mesh, 6, 256))


@check
def converted_conv1ds_are_sharded(mesh, folder):
    model = nn.Sequential(Conv1D(512, 256), nn.SiLU(), Conv1D(256, 512)).to(mesh.device_type)
    sharded, x = parallel(fp8.convert(model), mesh), varied(mesh, 6, 256)
    assert isinstance(sharded[2], Conv1D) and sharded[2].fp8_weight.placements == (Shard(1),)
    assert_near(sharded(x), model(x))


@check
def inductor_compiles_a_parallel_model(mesh, folder):
    for input_block in ("auto", ROW) if mesh.device_type == "cuda" else (ROW,):
        model, x = mlp(mesh, input_block=input_block), varied(mesh, 8, 256)
        with torch.no_grad():
            assert_near(torch.compile(parallel(model, mesh), fullgraph=True)(x), model(x))


@check
def each_rank_loads_its_own_cached_graph(mesh, folder):
    x, bias = varied(mesh, 4, 24), varied(mesh, 24)
    for _ in range(2):
        torch.compiler.reset()
        dist.barrier()
        add = torch.compile(fp8.bias_add, fullgraph=True, mode="lite")  # which has no kernel to build
        assert_same(add(place(x, mesh, 1), place(bias, mesh, None)), x + bias)


@check
def cut_blocks_and_gradients_are_traced(mesh, folder):
    model = mlp(mesh, 384, weight_block=TILE, input_block=ROW)
    compiled = torch.compile(parallel(model, mesh), fullgraph=True, backend="aot_eager")
    assert_same_training(compiled, model, varied(mesh, 2, 3, 256))


@check
def checkpoints_move_between_shardings(mesh, folder):
    def one_process(model):
        return model

    def two_ranks(model):
        return parallel(model, mesh)

    def transposed(model):
        return parallelize_module(model, mesh, {"0": RowwiseParallel(), "2": ColwiseParallel()})

    def wrapped(model):
        return torch.compile(two_ranks(model))

    def from_meta(model):
        return two_ranks(model.to("meta")).to_empty(device=mesh.device_type)

    routes = ((one_process, from_meta), (two_ranks, one_process), (wrapped, transposed), (two_ranks, wrapped))
    for index, (writer, reader) in enumerate(routes):
        original, other = (mlp(mesh, 384, weight_block=(ROW, TILE)[index % 2]) for _ in range(2))
        dcp.save(get_model_state_dict(writer(copy.deepcopy(original))), checkpoint_id=folder / f"checkpoint{index}")
        target = reader(other)
        state = copy.deepcopy(get_model_state_dict(target))
        dcp.load(state, checkpoint_id=folder / f"checkpoint{index}", no_dist=reader is one_process)
        set_model_state_dict(target, state)
        assert_same_state(get_model_state_dict(target), original.state_dict())


@check
def state_dict_options_know_the_weight(mesh, folder):
    original, target = mlp(mesh), mlp(mesh)
    trained = get_model_state_dict(original, options=StateDictOptions(ignore_frozen_params=True))
    assert set(trained) == {"0.bias", "2.bias"}
    is_nccl = dist.get_backend() == "nccl"
    target = parallel(target, mesh) if is_nccl else target
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=is_nccl)
    set_model_state_dict(target, original.state_dict(), options=options)
    assert_same_state(get_model_state_dict(target, options=options), original.state_dict())


@check
def mistakes_are_named(mesh, folder):
    x, layer = varied(mesh, 4, 512), parallel(mlp(mesh), mesh)[2]
    with pytest.raises(TypeError, match="`x` is a plain tensor"):
        fp8.linear(x, layer.fp8_weight, layer.weight_scale)
    with pytest.raises(ValueError, match=r"`scale` has shape \(2, 1\)"):
        fp8.quantize(place(x, mesh, 0), scale=place(x.new_ones(2, 1), mesh, 0))
    with pytest.raises(TypeError, match="once it is sharded"):
        layer.weight = nn.Parameter(varied(mesh, 256, 512))
    with pytest.raises(RuntimeError, match=r"`weight_scale` of .* has no gradient"):
        fp8.linear(place(x, mesh, 1), layer.fp8_weight, layer.weight_scale.requires_grad_()).sum().backward()
    if mesh.size() > 1:
        with pytest.warns(UserWarning, match="cut its groups of 128"):
            parallel(mlp(mesh, 384), mesh)(varied(mesh, 4, 256))


@check
def the_example_agrees_with_one_process(mesh, folder):
    compare = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tensor_parallel.py"))["compare"]
    report = compare(mesh.device_type, 256, is_compiled=False)
    assert f"(256, {1024 // mesh.size()})" in report and float(report.split()[-1]) < 0.015


def stage_collectives_on_the_host():
    """NCCL refuses two ranks on one GPU, and gloo has these three only for the CPU."""
    collectives, ranks = torch.ops._c10d_functional, dist.get_world_size()

    def on_host(collective):
        return lambda x, *args: collectives.wait_tensor(collective(x.cpu().contiguous(), *args)).to(x.device)

    def all_to_all(x, gather_dim, shard_dim, group):
        shards = on_host(collectives.all_gather_into_tensor)(x, ranks, group).chunk(ranks)
        return torch.cat(shards, gather_dim).chunk(ranks, shard_dim)[dist.get_rank()].contiguous()

    for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        torch.library.impl(f"_c10d_functional::{name}", "cuda", on_host(getattr(collectives, name)))
    torch.library.impl("_dtensor::shard_dim_alltoall", "cuda", all_to_all)


def run_rank(rank, device, backend, ranks, folder):
    if device == "cuda":
        torch.cuda.set_device(0)
    else:  # probing for vector instructions and precompiling headers take longer than all the checks
        torch._inductor.config.cpp.vec_isa_ok = torch._inductor.config.cpp_cache_precompile_headers = False
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=ranks, rank=rank)
    if device == "cuda" and backend != "nccl":
        stage_collectives_on_the_host()
    mesh = init_device_mesh(device, (ranks,))
    warnings.filterwarnings("ignore", ".* cut its groups")
    for function in CHECKS:
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            function(mesh, folder)
            verdict = "passed"
        except (Exception, pytest.fail.Exception):
            verdict = f"failed\n{traceback.format_exc()}"
        print(f"rank {rank}: {function.__name__} {verdict}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    device, backend, ranks, folder = sys.argv[1:]
    print(f"{len(CHECKS)} checks", flush=True)
    arguments, method = (device, backend, int(ranks), Path(folder)), "fork" if device == "cpu" else "spawn"
    torch.multiprocessing.start_processes(run_rank, arguments, int(ranks), start_method=method)
