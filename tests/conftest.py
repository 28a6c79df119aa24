import os

from tests import default_list

# Test processes share one GPU, so each returns the memory that it has finished with.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
# What the user has tuned must not change what the tests run.
os.environ["PALLAS_GEMM_TUNING_FILE"] = os.path.join(os.path.dirname(__file__), "absent.json")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the whole programs and builds that CI runs")
    parser.addoption("--exhaustive", action="store_true", help="run every test, whatever the default list says")


def pytest_collection_modifyitems(config, items):
    import jax

    from tests.harness import ON_GPU  # Starts JAX, which reads the settings above.

    if config.getoption("--exhaustive"):
        return
    runs = {item: _is_default(item) or (ON_GPU and _uses_the_gpu(item)) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not runs[item]])
    items[:] = filter(runs.get, items)
    if not ON_GPU:  # LLVM would take a third of the time, to optimize programs that run once on tiny arrays.
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"


def _is_default(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        return False
    if not item.get_closest_marker("exhaustive"):
        return True
    return item.cls is not None and any(entry.names(item.cls, item.name) for entry in default_list.entries())


def _uses_the_gpu(item):
    from tests.harness import simulated_arch

    is_marked = any(mark.kwargs.get("off_device") for mark in item.iter_markers("exhaustive"))
    return not (
        is_marked or getattr(item.cls, "is_emulated", False) or simulated_arch(getattr(item.cls, "backend", None))
    )
