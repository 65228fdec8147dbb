"""Everything that touches Inductor. Compile workers import parts of this package, so this module imports nothing."""


def install() -> None:
    """Extend Inductor. If it is not as we know it this raises, and the takeovers, which come last, stay off."""
    from . import cache_key, decompositions, epilogue, fbgemm, gelu, gemm, lookup, takeover, unpack

    for extension in (cache_key, epilogue, gemm, unpack, decompositions, lookup, gelu, takeover, fbgemm):
        extension.install()
