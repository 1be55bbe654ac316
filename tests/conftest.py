from pathlib import Path

import pytest

GPU_TESTS = Path(__file__).with_name("gpu")
SLOW = ("test_installed", "test_every_model", "test_cluster", "test_clips", "test_pages", "test_on_a_board")
SLOW += (
    "test_tune",
    "test_inspect",
    "test_t2t",
    "test_families",
    "test_answers",
    "test_layers",
    "test_settling",
)


def _on_gpu(config):
    return config.getoption("markexpr") == "gpu"


def pytest_configure(config):
    if (own := config.getoption("--bundle")) and not (own / "bundle.json").is_file():
        raise pytest.UsageError(f"--bundle: {own} is not a bundle, since it has no bundle.json.")
    config.pluginmanager.import_plugin("tests.gpu.report" if _on_gpu(config) else "tests.support.workstation")


def pytest_ignore_collect(collection_path, config):
    """A board cannot even import the other tests."""
    if collection_path.parent == GPU_TESTS.parent and (collection_path == GPU_TESTS) != _on_gpu(config):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    # The slowest start first, so that no process is left alone with them at the end.
    items.sort(key=lambda item: (not item.get_closest_marker("real_weights"), item.path.stem not in SLOW))
    if not config.getoption("--full-size"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full_size")])
        items[:] = [item for item in items if not item.get_closest_marker("full_size")]
