import shutil

import pytest
from support.checkpoints import (
    convert,
    tiny,
)

import inductor_fp8 as fp8


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    fp8.save_pretrained(convert(tiny(), only="mlp"), folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")
