"""Figures on the evaluation photos, which nothing is calibrated or tuned on."""

import numpy as np
from PIL import Image

import vitexport
from vitexport.data.datasets import read_dataset


def without_profile(path):
    """The libraries that we are compared with ignore a photo's colour profile."""
    with Image.open(path) as image:
        return image.copy() if image.info.pop("icc_profile", None) else path


def evaluation_set(bundle, shared, step=1):
    samples, model = read_dataset(shared / "images/eval", bundle.manifest)[::step], vitexport.load(bundle)
    return samples, np.stack([model.preprocess(without_profile(sample.path)) for sample in samples])


def mean_cosine(got, wanted):
    return ((got * wanted).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(wanted, axis=1)).mean()


def vectors(model, inputs):
    """Of a predictor, or of a pipeline, which names them."""
    return found["logits"] if isinstance(found := model.run(inputs), dict) else found
