"""Everything that touches Inductor."""


def install() -> None:
    pass
