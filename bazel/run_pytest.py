"""The program of every Bazel test."""

import os
import sys

import pytest

if __name__ == "__main__":
    os.environ["PALLAS_GEMM_CACHE_DIR"] = os.environ["TEST_TMPDIR"]
    sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
