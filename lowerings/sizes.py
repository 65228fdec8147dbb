"""Questions about symbolic sizes whose answers only choose speed."""

from typing import Any

import sympy
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv, Mod

UNKNOWN_SIZE = 4096
"""What a plan assumes of a size that depends on data."""


def in_integers(expression: Any) -> Any:
    """sympy's `//` is the floor of a fraction, which Inductor would compute in floating point."""
    return sympy.sympify(expression).replace(sympy.floor, lambda x: FloorDiv(*sympy.together(x).as_numer_denom()))


def are_static(*extents: Any) -> bool:
    return all(sympy.sympify(extent).is_number for extent in extents)


def hint(size: sympy.Expr) -> int:
    return V.graph.sizevars.optimization_hint(size, fallback=UNKNOWN_SIZE)


def holds(condition: sympy.Basic) -> bool:
    """Whether `condition` is true whenever the graph runs.

    Under `torch.compile` a guard makes it so. An exported program cannot recompile, so it must hold without one.
    """
    condition = in_integers(condition)
    if V.graph.aot_mode or free_unbacked_symbols(condition):
        return V.graph.sizevars.statically_known_true(condition)
    return V.graph.sizevars.guard_or_false(condition)


def is_multiple(size: sympy.Expr, factor: int) -> bool:
    return V.graph.sizevars.statically_known_multiple_of(size, factor) or holds(sympy.Eq(Mod(size, factor), 0))
