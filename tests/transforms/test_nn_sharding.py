"""Runs tests/nn_processes.py on 4 simulated devices."""

import os
import pathlib
import subprocess
import sys

import pytest


@pytest.mark.exhaustive(off_device=True)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("check", ["partitioned_experts", "partitioned_adapters", "adapters_by_column", "loaded"])
def test_on_four_devices(check, kind, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.nn_processes", check, kind, tmp_path],
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
        check=True,
        timeout=600,
    )
