"""Records for `explain` which of the user's modules a decision was made in."""

from collections.abc import Callable

from torch.fx import Node

from inductor_fp8 import config, notes


def layer_name(node: Node) -> str:
    """Dynamo's expression for the innermost module that was running."""
    return next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("",))[0]


def accepts(what: str, node: Node, why_not: Callable[[Node], str | None]) -> bool:
    """Whether to take over `what`, which `node` computes."""
    if reason := why_not(node) if config.takeover else "takeover is off":
        notes.add(notes.Note([layer_name(node)], declined=f"{what}: {reason}"))
    return not reason
