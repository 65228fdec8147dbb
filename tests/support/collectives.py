"""Runs TorchRec with codecs, and saves what came out: `python -m support.collectives DEVICE FOLDER`.

On the CPU two gloo ranks are forked, so that TorchRec is imported once. On a GPU there is one NCCL rank.
"""

import contextlib
import copy
import datetime
import logging
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import comm_ops, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import QuantizedCommCodecs, ShardingEnv
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import inductor_fp8 as fp8

from . import recorded
from .collective_cases import DIRECT, ROW_DIM, SHARDED

FBGEMM = torch.ops.fbgemm
TABLE_ROWS = 16
MAGNITUDE = 50  # far above 0.9375, where unscaled FP8 clips


def _pack_with_fbgemm(x, forward):
    exponent_bits, bias, largest = (4, 15, 0.9375) if forward else (5, 31, 0.875)
    amax = x.float().abs().amax(1, keepdim=True).clamp(min=1e-20 if len(x) > 20 else 0)
    multiplier = torch.full_like(amax, largest) / (1e-20 + amax)
    codes = FBGEMM.FloatToHFP8Quantized(x * multiplier, exponent_bits, bias, largest)
    return torch.cat([codes, multiplier.view(torch.uint8), codes.new_zeros(len(x), 4)], 1)


def _unpack_with_fbgemm(packed, forward, output_dtype=0):
    assert output_dtype == 0
    values = FBGEMM.HFP8QuantizedToFloat(packed[:, :-8].contiguous(), *((4, 15) if forward else (5, 31)))
    return values / packed[:, -8:-4].view(torch.float32)


def give_fbgemm_cpu_kernels():
    """Its rowwise operators need a GPU. These use its elementwise ones, and none of our code."""
    library = torch.library.Library("fbgemm", "IMPL")
    library.impl("FloatToFP8RowwiseQuantized", _pack_with_fbgemm, "CPU")
    library.impl("FP8RowwiseQuantizedToFloat", _unpack_with_fbgemm, "CPU")
    for name, forward in (("rowwise_fwd_24x64", True), ("rowwise_bwd_24x64", False)):
        case = recorded.load(name)
        assert torch.equal(FBGEMM.FloatToFP8RowwiseQuantized(case["x"], forward), case["packed"])
        assert torch.equal(FBGEMM.FP8RowwiseQuantizedToFloat(case["packed"], forward), case["y"])
    return library


def make_registry(library, options):
    if library == "ours":
        return fp8.torchrec.registry(ROW_DIM, **options)
    gradient_dtype = options.get("gradient_dtype")
    config = QCommsConfig(
        forward_precision=CommType.FP8,
        backward_precision=CommType.BF16 if gradient_dtype == torch.bfloat16 else CommType.FP8,
        fp8_quantize_dim=ROW_DIM,
        fp8_quantize_dim_bwd=options.get("gradient_row_dim"),
        fp8_bwd_uses_143=gradient_dtype == torch.float8_e4m3fn,
    )
    return get_qcomm_codecs_registry(config)


@contextlib.contextmanager
def our_operator_calls():
    """Yields a list, which then gets each call's operator and `forward`."""
    calls = []

    def spy(name):
        def call(x, forward, **options):
            calls.append((name, forward))
            return getattr(fp8, name)(x, forward, **options)

        return mock.patch.object(fp8.torchrec, name, call)

    with spy("pack_rowwise"), spy("unpack_rowwise"):
        yield calls


def make_tables(case, device):
    module, config = (
        (torchrec.EmbeddingCollection, torchrec.EmbeddingConfig)
        if case.is_sequence
        else (torchrec.EmbeddingBagCollection, torchrec.EmbeddingBagConfig)
    )
    tables = [
        config(name=f"t{index}", feature_names=[f"f{index}"], embedding_dim=width, num_embeddings=TABLE_ROWS)
        for index, width in enumerate(case.widths)
    ]
    return module(tables=tables, device=torch.device(device))


def make_features(case, batch):
    keys = [f"f{index}" for index in range(len(case.widths))]
    is_variable = isinstance(batch, tuple)
    lengths = torch.randint(1, 4, (sum(batch) if is_variable else batch * len(keys),))
    values = torch.randint(TABLE_ROWS, (int(lengths.sum()),))
    if not is_variable:
        return torchrec.KeyedJaggedTensor(keys, values, lengths=lengths, stride=batch)
    inverse = torch.stack([torch.arange(max(batch)) % size for size in batch])
    return torchrec.KeyedJaggedTensor(
        keys,
        values,
        lengths=lengths,
        stride_per_key_per_rank=[[size] for size in batch],
        inverse_indices=(keys, inverse),
    )


def look_up(module, features):
    found = module(features)
    found = found.wait() if hasattr(found, "wait") else found
    if isinstance(found, torchrec.KeyedTensor):
        return torch.cat([found[key] for key in sorted(found.keys())], 1)
    return torch.cat([found[key].values() for key in sorted(found)])


def shard(case, registry):
    sharder = (EmbeddingCollectionSharder if case.is_sequence else EmbeddingBagCollectionSharder)(
        qcomm_codecs_registry=registry
    )
    spread = {"rows": sharding_plan.row_wise(), "columns": sharding_plan.column_wise(ranks=[0, 1])}
    placements = {
        f"t{index}": spread.get(owner) or sharding_plan.table_wise(owner) for index, owner in enumerate(case.owners)
    }
    tables = make_tables(case, "meta")
    apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 1.0})
    plan = sharding_plan.construct_module_sharding_plan(tables, placements, sharder, 2, 2, "cpu")
    return sharder.shard(tables, plan, ShardingEnv.from_process_group(dist.group.WORLD), torch.device("cpu"))


def local_shards(sharded, whole):
    """Each piece of a table that this rank holds, with the unsharded weight and the piece's place in it."""
    for name, table in sharded.state_dict().items():
        for piece in table.local_shards():
            box = zip(piece.metadata.shard_offsets, piece.metadata.shard_sizes, strict=True)
            yield piece.tensor, whole.get_parameter(name), tuple(slice(start, start + size) for start, size in box)


def flatten(tensors):
    return torch.cat([torch.empty(0), *(tensor.detach().flatten() for tensor in tensors)])


def train_sharded(case, library):
    """One step of SGD at rate 1, beside the same tables in one piece, which see the batches of both ranks."""
    torch.manual_seed(0)
    rank, whole = dist.get_rank(), make_tables(case, "cpu")
    for weight in whole.parameters():
        torch.nn.init.normal_(weight, std=MAGNITUDE)
    features = [make_features(case, batch) for batch in case.batches]
    empty = torch.empty(0, sum(case.widths), requires_grad=True)  # the unsharded module refuses an empty batch
    exact = [look_up(whole, batch) if batch.stride() else empty for batch in copy.deepcopy(features)]
    upstream = [MAGNITUDE * torch.randn_like(output) for output in exact]
    torch.autograd.backward(exact, [gradient / len(exact) for gradient in upstream])

    sharded = shard(case, make_registry(library, case.options))
    shards = list(local_shards(sharded, whole))
    for piece, weight, place in shards:
        piece.copy_(weight.detach()[place])
    with our_operator_calls() as calls:
        output = look_up(sharded, features[rank])
        output.backward(upstream[rank].to(output.dtype))
    return {
        "output": output.detach(),
        "exact_output": exact[rank].detach(),
        "gradient": flatten(weight[place] - piece for piece, weight, place in shards),
        "exact_gradient": flatten(weight.grad[place] for _, weight, place in shards),
        "calls": calls,
    }


class OppositeEnds:
    """Lets one rank send with one codec, and receive with another."""

    def __init__(self, sender, receiver):
        self.sender, self.receiver = sender, receiver

    def __getattr__(self, name):
        return getattr(self.sender, name)

    def decode(self, packed, ctx=None):
        if ctx is not None:
            ctx = self.receiver.create_context()
            ctx.row_dim_quant = ctx.row_dim + 8  # FBGEMM's codec notes this when it sends
        return self.receiver.decode(packed, ctx)


def exchange(collective, x, codecs, group):
    """TorchRec's public functions skip the collective, and so the codec, in a group of one."""
    request, (rows, width) = comm_ops.Request(group, device=x.device), x.shape
    if collective == "pooled":
        info = comm_ops.All2AllPooledInfo([rows], [width], None, None, codecs)
        comm_ops.All2All_Pooled_Req.apply(group, request, info, x, comm_ops.DefaultAll2AllSingle())
    elif collective == "variable":
        info = comm_ops.VariableBatchAll2AllPooledInfo([[rows]], [rows], [[width]], codecs)
        comm_ops.Variable_Batch_All2All_Pooled_Req.apply(
            group, request, info, x.flatten(), comm_ops.DefaultAll2AllSingle()
        )
    elif collective == "sequence":
        lengths, order = (torch.tensor(value, dtype=torch.int32, device=x.device) for value in ([[rows]], [0]))
        info = comm_ops.All2AllSequenceInfo(width, lengths, order, order, [rows], [rows], codecs=codecs)
        comm_ops.All2All_Seq_Req.apply(group, request, info, x)
    else:
        comm_ops.ReduceScatterBase_Req.apply(group, request, comm_ops.ReduceScatterBaseInfo(x.size(), codecs), x)
    return request.wait().view(rows, width)


def train_directly(case, libraries, device, group):
    torch.manual_seed(0)
    x, upstream = (MAGNITUDE * torch.randn(case.shape, device=device) for _ in range(2))
    key = {
        "sequence": "SEQUENCE_EMBEDDINGS_ALL_TO_ALL",
        "reduce_scatter": "POOLED_EMBEDDINGS_REDUCE_SCATTER",
    }.get(case.collective, "POOLED_EMBEDDINGS_ALL_TO_ALL")
    sender, receiver = (make_registry(library, case.options)[key] for library in libraries)
    codecs = QuantizedCommCodecs(
        OppositeEnds(sender.forward, receiver.forward), OppositeEnds(sender.backward, receiver.backward)
    )
    with our_operator_calls() as calls:
        output = exchange(case.collective, x.requires_grad_(), codecs, group)
        output.backward(upstream.to(output.dtype))
    tensors = {"output": output, "exact_output": x, "gradient": x.grad, "exact_gradient": upstream}
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()} | {"calls": calls}


def run_rank(rank, ranks, device, folder):
    backend, timeout = "gloo" if device == "cpu" else "nccl", datetime.timedelta(seconds=120)
    dist.init_process_group(backend, (folder / "store").as_uri(), timeout, ranks, rank)
    alone, _ = dist.new_subgroups(1)
    results = {
        (name, libraries): train_directly(case, libraries, device, alone)
        for name, case in DIRECT.items()
        for libraries in case.pairings
    }
    if ranks == 2:
        results |= {
            (name, libraries): train_sharded(case, libraries[rank])
            for name, case in SHARDED.items()
            for libraries in case.pairings
        }
    torch.save(results, folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    device, folder = sys.argv[1], Path(sys.argv[2])
    logging.disable(logging.WARNING)  # TorchRec logs several for each registry and table
    if device == "cpu":
        kept_alive = give_fbgemm_cpu_kernels()
        torch.multiprocessing.start_processes(run_rank, (2, device, folder), nprocs=2, start_method="fork")
    else:
        torch.cuda.set_device(0)
        run_rank(0, 1, device, folder)
