"""What PyTorch gives, which every stage is held to."""

import numpy as np

from vitexport import progress
from vitexport.bundle import Floats, Pixels, Preprocessing, filled
from vitexport.data.calibration import stored_inputs
from vitexport.errors import InputError, opt, warn
from vitexport.media.preprocess import normalise
from vitexport.models.torch_model import TorchModel
from vitexport.verify.gates import FP32_MAX_ERROR


def run_in_pytorch(model: TorchModel, samples: Pixels, preprocessing: Preprocessing, batch: int) -> Floats:
    """The samples are in the bundle's form, and are run `batch` at a time."""
    values = normalise(samples, preprocessing) if preprocessing.normalise_in_graph else samples
    parts = [values[start : start + batch] for start in range(0, len(values), batch)]
    return np.concatenate([model.run(filled(part, batch))[: len(part)] for part in parts])


def run_references(model: TorchModel, preprocessing: Preprocessing, batches: range) -> tuple[Pixels, Floats]:
    images = list(stored_inputs(preprocessing, batches[0]))
    parts = [
        run_in_pytorch(model, batch, preprocessing, batches[0])
        for batch in progress.track(images, "Running PyTorch")
    ]
    inputs, outputs = np.concatenate(images), np.concatenate(parts)
    if not np.isfinite(outputs).all():
        raise InputError(f"{model.name} gives NaN or infinity in PyTorch itself.", "Check its weights.")
    if not is_close(run_in_pytorch(model, images[0], preprocessing, batches[0]), parts[0]):
        raise InputError(
            f"{model.name} gives two outputs for one image, even in evaluation mode.",
            "Look for randomness in it, such as F.dropout without training=self.training, or random masking.",
        )
    if batches[-1] > 1:
        _require_separate_rows(model, inputs[0], outputs[0], preprocessing, inputs[:0:-1], max(batches[0], 2))
    if (outputs == outputs[0]).all():
        warn(f"{model.name} gives every image the same output, so the checks prove little. Is it trained?")
    return inputs, outputs


def _require_separate_rows(
    model: TorchModel, sample: Pixels, wanted: Floats, preprocessing: Preprocessing, others: Pixels, size: int
) -> None:
    """An image's output must not depend on the rest of its batch, which is often padding."""
    try:
        got = run_in_pytorch(
            model, np.concatenate([others[: min(size - 1, 3)], [sample]]), preprocessing, size
        )[-1]
    except InputError as error:
        raise InputError(
            f"{model.name} fixes its batch size inside. {error.cause}", f"Pass that one size to {opt.batch}."
        ) from error
    if not is_close(got, wanted):
        raise InputError(
            f"{model.name} gives an image another output when the rest of its batch changes.",
            f"Export it with {opt.batch(1)}, and look for a reshape or a mean that crosses the batch.",
        )


def is_close(got: Floats, wanted: Floats) -> bool:
    """Within the FP32 gate."""
    limit = FP32_MAX_ERROR * np.abs(wanted).max()
    return got.shape == wanted.shape and bool(np.abs(got - wanted).max() <= limit)
