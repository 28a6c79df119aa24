"""Runs tests/moe_processes.py: on 8 simulated devices, and in two processes that share the experts."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.moe_oracle import inputs
from tests.moe_processes import SHARED


@contextlib.contextmanager
def started(*arguments, devices):
    with subprocess.Popen(
        [sys.executable, "-m", "tests.moe_processes", *map(str, arguments)],
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return output


_IN_EVERY_RUN = {("tokens_and_width", "auto"), ("tokens", "explicit")}


@pytest.mark.parametrize(
    ("check", "kind"),
    [
        pytest.param(
            check, kind, marks=() if (check, kind) in _IN_EVERY_RUN else pytest.mark.exhaustive(off_device=True)
        )
        for check in ("tokens", "tokens_and_width", "experts", "quantized", "all_to_all")
        for kind in ("auto", "explicit", "mixed")
    ],
)
@pytest.mark.slow
def test_on_eight_devices(check, kind):
    with started(check, kind, devices=8) as process:
        output_of(process)


@pytest.mark.slow
def test_two_processes_load_their_own_experts_and_exchange_tokens(tmp_path):
    _, w_in, w_out, _, _ = inputs(**SHARED)
    stacks = dict(zip(("gate", "up", "down"), (*np.split(w_in, 2, axis=-1), w_out), strict=True))
    tensors = {f"e.{e}.{name}.weight": w.T.copy() for name, stack in stacks.items() for e, w in enumerate(stack)}
    save_file(tensors, tmp_path / "model.safetensors")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    with (
        started("one_of_two", tmp_path, address, 0, devices=1) as first,
        started("one_of_two", tmp_path, address, 1, devices=1) as second,
    ):
        for process, experts in ((first, (0, 1)), (second, (2, 3))):
            own = sorted(f"e.{expert}.{name}.weight" for expert in experts for name in stacks)
            assert {" ".join(["read", *own]), "exchanged among 2"} <= set(output_of(process).splitlines())
