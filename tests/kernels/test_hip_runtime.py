"""What the handler of "hip" asks of HIP and of CUDA's driver, which no simulation reaches."""

import importlib.util
import pathlib
import subprocess
import sys
import tempfile

import pytest
from absl.testing import parameterized

from pallas_gemm._backends.native import compilers

_USER = "import ctypes, sys; mock = ctypes.CDLL(sys.argv[1]); mock.launch(b'image'); mock.launch(b'rubbish')"


@pytest.mark.exhaustive(off_device=True)
class RuntimeTest(parameterized.TestCase):
    def headers(self, package, folder):
        spec = importlib.util.find_spec(package)
        paths = [pathlib.Path(root, folder) for root in (spec.submodule_search_locations if spec else ())]
        return next(filter(pathlib.Path.is_dir, paths), None) or self.skipTest("needs the `compile` dependency group")

    def printed(self, platform, name, headers):
        """In a process of its own, where no real runtime has this name."""
        flags = [f"-DPG_{platform}", "-D__HIP_PLATFORM_AMD__", f"-I{compilers.SOURCES}", f"-I{headers}"]
        source = pathlib.Path(__file__).with_name("hip_runtime_mock.cc")
        build = compilers.for_cpu("mock.so", str(source), *flags, "-fvisibility=default", f"-Wl,-soname,{name}")
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*compilers.commands(build)[0], "-o", f"{folder}/mock.so"], check=True)
            return subprocess.check_output([sys.executable, "-c", _USER, f"{folder}/mock.so"], text=True).splitlines()

    @parameterized.parameters(
        ("ROCM", "libamdhip64.so.7", "triton", "backends/amd/include", "hip"),
        ("CUDA", "libcuda.so.1", "nvidia", "cu13/include", "cu"),
    )
    def test_calls(self, platform, name, package, folder, prefix):
        expected = [
            "get pallas_gemm_hip from image",
            *["allow function 49216"] * (platform == "CUDA"),
            "fit function threads=512 bytes=49216",
            "launch function grid=40,1,1 block=512,1,1 bytes=49216 on stream k=77 extra=0",
            "device=5 blocks=3",
            f"{prefix}ModuleLoadData failed with error 200",
        ]
        self.assertEqual(self.printed(platform, name, self.headers(package, folder)), expected)

    def test_runtime_that_is_not_loaded(self):
        printed = self.printed("ROCM", "another.so", self.headers("triton", "backends/amd/include"))
        self.assertEqual(printed, ["libamdhip64.so.7 is not loaded"] * 2)
