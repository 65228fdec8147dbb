"""Puts the plugin's source and settings into Inductor's cache key, which covers neither lowerings nor patterns."""

import torch
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass

from inductor_fp8 import config
from inductor_fp8.fingerprint import source_fingerprint


class _Fingerprint(CustomGraphModulePass):
    """Filed as the pass of a device type that does not exist, so Inductor hashes it and never runs it."""

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        raise AssertionError("no graph has this device type")

    def uuid(self) -> str:
        return f"{source_fingerprint()} takeover={config.takeover} everywhere={config.takeover_everywhere}"


def install() -> None:
    custom_backend_passes["inductor_fp8"] = _Fingerprint()
