"""Package a converted model with AOTInductor, and run the package in a process that does not load the plugin."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import inductor_fp8 as fp8

SERVE = """
import sys, torch
model = torch._inductor.aoti_load_package(sys.argv[1])
assert "inductor_fp8" not in sys.modules
torch.save(model(torch.load(sys.argv[2])), sys.argv[2])
"""


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="the .pt2 file to write")
    parser.add_argument("--rows", type=int, default=4096, help="the batch size to tune for; any other runs too")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")

    model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).to("cuda", torch.bfloat16)
    x = torch.randn(options.rows, 1024, device="cuda", dtype=torch.bfloat16)
    program = torch.export.export(fp8.convert(model), (x,), dynamic_shapes=[{0: torch.export.Dim("rows", max=1 << 18)}])
    torch._inductor.aoti_compile_and_package(program, package_path=str(options.package))

    batch, exchange = torch.randn(300, 1024).to(x), options.package.with_suffix(".batch")
    torch.save(batch, exchange)
    without_plugin = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run([sys.executable, "-c", SERVE, options.package, exchange], env=without_plugin, check=True)
    served, expected = torch.load(exchange).float(), model(batch).float()
    exchange.unlink()
    print(f"{options.package}: relative difference from eager {(served - expected).norm() / expected.norm():.4f}")


if __name__ == "__main__":
    main()
