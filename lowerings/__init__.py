"""Everything that touches Inductor. Compile workers import parts of this package, so this module imports nothing."""


def make_traceable() -> None:
    """Let Dynamo trace the calls that we take over. It may do so before Inductor is imported."""
    from . import compat, fbgemm

    compat.make_scaled_mm_v2_traceable()
    fbgemm.make_traceable()


def install() -> None:
    """Extend Inductor. If it is not as we know it this raises, and the takeovers, which come last, stay off."""
    from . import (
        activations,
        attention,
        cache_key,
        cpp_launch,
        decompositions,
        epilogue,
        fbgemm,
        fusion,
        gemm,
        lookup,
        norm_groups,
        overlap,
        packaged,
        reductions,
        softmax,
        softmax_takeover,
        takeover,
        unpack,
        weight_only,
        weight_writes,
    )

    operators = (
        epilogue,
        cpp_launch,
        gemm,
        unpack,
        softmax,
        decompositions,
        packaged,
        reductions,
        norm_groups,
        overlap,
        lookup,
        activations,
        fusion,
        weight_writes,
    )
    for extension in (cache_key, *operators, takeover, softmax_takeover, weight_only, fbgemm, attention):
        extension.install()
