import pytest

import vitexport
from tests.support import dense
from vitexport.bundle.reading import open_bundle


@pytest.fixture(scope="session")
def rt_detr(made_once):
    """Of a file like RT-DETR's own: it also takes orig_target_sizes, and gives int64 labels."""

    def export(folder):
        folder.mkdir()
        file = dense.rt_detr_like().write(folder / "a.onnx")
        vitexport.export(file, output=folder / "bundle", batch="1:2", **dense.AS_RT_DETR)

    return open_bundle(made_once("served rt-detr", export) / "bundle")
