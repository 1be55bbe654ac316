"""The docs' worked example, with OWL-ViT's published weights."""

import av
import pytest

import vitexport
from tests.support.client import wait_until


@pytest.mark.real_weights
def test_two_cars_go_each_way(cli, shared, broker, step, tmp_path):
    """The times are those at which the clip's frames show each car's middle on the line."""
    owl = vitexport.export(
        "hf:google/owlvit-base-patch32", prompts=["a photo of a car"], output=tmp_path / "owl"
    )
    options = "--line", "middle=0,216,768,216", "--annotate", "counted.mp4", "--mqtt", broker.url
    outcome = cli("predict", owl.path, shared / "video/car-detection.mp4", *options, "--every", step)
    assert outcome.code == 0 and outcome.out.endswith("in all  middle: 2 in, 2 out\n")
    wait_until(lambda: len(broker.on("vitexport/0/events")) == 4)
    found = sorted((each["direction"], each["time"]) for each in broker.on("vitexport/0/events"))
    near = [pytest.approx(time, abs=0.1 + 0.08 * step) for time in (6.4, 16.9, 16.5, 26.6)]
    assert found == list(zip(("in", "in", "out", "out"), near, strict=True))
    with av.open(tmp_path / "counted.mp4") as drawn:
        assert sum(1 for _ in drawn.decode(video=0)) == 377
