import pytest
from support import offline

from inductor_fp8.ops.library import forget_prepared_calls


@pytest.fixture
def capability():
    """Changes the pretend GPU for one test."""
    forget_prepared_calls()
    yield offline.set_capability
    forget_prepared_calls()
    offline.set_capability((9, 0))
