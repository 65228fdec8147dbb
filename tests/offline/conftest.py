import pytest
from support import offline


@pytest.fixture
def capability():
    """Changes the pretend GPU for one test."""
    yield offline.set_capability
    offline.set_capability((9, 0))
