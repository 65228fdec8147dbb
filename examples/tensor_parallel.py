"""A gated MLP in FP8, split over several processes by torch's own `parallelize_module`.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import inductor_fp8 as fp8


class GatedMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


@torch.no_grad()
def compare(device: str, width: int, is_compiled: bool) -> str:
    torch.manual_seed(0)  # every rank must get the same input
    model = fp8.convert(GatedMlp(width).to(device, torch.bfloat16))
    x = torch.randn(64, width, device=device, dtype=torch.bfloat16)

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    sharded = parallelize_module(copy.deepcopy(model), mesh, plan)

    expected, y = (torch.compile(each, disable=not is_compiled)(x).float() for each in (model, sharded))
    difference = (y - expected).norm() / expected.norm()
    shard = tuple(sharded.state_dict()["down.weight"].to_local().shape)
    return f"{mesh.size()} ranks hold {shard} of `down` each, relative difference from one process {difference:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024, help="of the input; the hidden layer is 4 times as wide")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    options = parser.parse_args()
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    report = compare("cuda" if has_gpus else "cpu", options.width, not options.eager)
    if dist.get_rank() == 0:
        print(report)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
