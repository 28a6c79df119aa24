import os
import zlib

# Test processes share one GPU, so each returns the memory that it has finished with.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
# What the user has tuned must not change what the tests run.
os.environ["PALLAS_GEMM_TUNING_FILE"] = os.path.join(os.path.dirname(__file__), "absent.json")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow tests, as on a GPU")


def pytest_collection_modifyitems(config, items):
    from tests.harness import ON_GPU  # Starts JAX, which reads the settings above.

    if not (ON_GPU or config.getoption("--exhaustive")):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    sampled = item.get_closest_marker("sampled")
    is_in_sample = not sampled or zlib.crc32(item.nodeid.encode()) % sampled.kwargs["one_in"] == 0
    return is_in_sample and not item.get_closest_marker("exhaustive")
