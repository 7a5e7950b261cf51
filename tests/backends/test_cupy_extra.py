"""The CuPy extras are enough on a machine that has a driver and no CUDA toolkit."""

import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.needs("cupy"), pytest.mark.package, pytest.mark.versions]


def test_cuda_s_headers_and_nvrtc_are_found_inside_the_environment():
    from cuda import pathfinder  # CuPy looks for both through this package.

    headers = Path(pathfinder.find_nvidia_header_directory("cudart"))
    assert headers.is_relative_to(sys.prefix)
    assert (headers / "cuda_bf16.h").is_file()
    assert Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path).is_relative_to(sys.prefix)
