import numpy as np
import pytest
import torch

from tests.support import dense, families
from vitexport.bundle import Pruning
from vitexport.models import loading
from vitexport.models.pruning import decoder_layers, has_learned_queries, operations, pruned
from vitexport.models.request import Request, Source

IMAGES = np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)


@pytest.mark.parametrize(("family", "learned"), [("Detr", True), ("RTDetr", False)])
def test_a_pruned_detector_is_the_one_that_its_library_builds_so(family, learned, detector, tmp_path):
    original, _ = families.saved(f"{family}ForObjectDetection", tmp_path, decoder_layers=2)
    config, weights = original.config, original.state_dict()
    config.decoder_layers, config.num_queries = 1, 4
    kept, small = (1, 2, 5, 7) if learned else (0, 1, 2, 3), type(original)(config).eval()
    own = {
        key: weights[key][list(kept)] if "query_position" in key else weights[key]
        for key in small.state_dict()
    }
    small.load_state_dict(own)
    with torch.no_grad():
        wanted = small(torch.tensor(IMAGES))

    with loading.opened(Request(Source.of(f"hf:{tmp_path}"), size=(64, 64))) as model:
        before, pruning = model.run(IMAGES), Pruning(decoder_layers=1, queries=kept, min_agreement=0.9)
        assert (decoder_layers(model), has_learned_queries(model)) == (2, learned)
        with pruned(model, detector.manifest, pruning) as less:
            (logits, boxes), work = less.call(IMAGES).values(), operations(less, IMAGES)
        assert np.array_equal(model.run(IMAGES), before) and work < operations(model, IMAGES)
    torch.testing.assert_close((logits[:, :4], boxes[:, :4]), (wanted.logits, wanted.pred_boxes))
    assert logits.shape[1] == model.outputs[0].shape[0] and logits[0, 4:].softmax(1)[:, :-1].max() < 1e-6


@pytest.mark.parametrize("in_pixels", [False, True])
def test_boxes_stay_in_place_on_a_smaller_image(in_pixels, squares_bundle):
    class Squares(dense.Squares):
        def forward(self, images):
            seen.append(tuple(images.shape[2:]))
            found, sides = super().forward(images), torch.tensor([*images.shape[:1:-1]] * 2)
            return found | {"pred_boxes": found["pred_boxes"] * (sides if in_pixels else 1)}

    seen, images, manifest = [], np.zeros((1, 3, 128, 192), np.float32), squares_bundle.manifest
    images[..., 32:64, 96:128] = 1
    settings = manifest.postprocessing.model_copy(update={"boxes_in_pixels": in_pixels})
    manifest = manifest.model_copy(update={"postprocessing": settings})
    with (
        loading.opened(Request(Source.of(module := Squares()), size=(128, 192)), module) as model,
        pruned(model, manifest, Pruning(scale=0.5, min_agreement=0.9)) as less,
    ):
        np.testing.assert_allclose(less.run(images), model.run(images), rtol=1e-3)
    assert seen[-2:] == [(64, 96), (128, 192)]
