"""The budget that each lossy file of a bundle is held to, and the images for which it holds."""

from vitexport.backends.runner import RunSpec
from vitexport.bundle import FP32, Draft, Manifest, Merging, Variant
from vitexport.errors import call, warn
from vitexport.names import BUILT_IN, Precision
from vitexport.tasks import task_of
from vitexport.verify.gates import FLOOR_ERROR, Budget


def stored_reference(manifest: Manifest) -> str:
    return f"{manifest.original}'s stored {'outputs' if manifest.outputs else 'logits'}"


def budget(manifest: Manifest, min_agreement: float, merging: Merging | None = None) -> Budget:
    is_smoothed = bool(merging and merging.schedule) and task_of(manifest).has_smoothed_disagreement
    return Budget(min_agreement, manifest.random_weights or bool(manifest.untrained), is_smoothed)


def budget_of(manifest: Manifest, variant: Variant) -> Budget:
    """Plain FP32 and FP16 have none of their own, and take INT8's."""
    merging = manifest.merging_of(variant)
    made = manifest.calibration_of(variant) or merging
    own = made.min_agreement if made else variant.form and manifest.candidate_agreement
    return budget(manifest, own or manifest.default_agreement, merging)


def lossy_file(manifest: Manifest, spec: RunSpec) -> str | None:
    """The file that had to hold a budget for this to run, if one did."""
    if spec.variant.is_quantized:
        return spec.onnx(spec.graphs(manifest)[0])
    return manifest.at(spec.size).graph.onnx(FP32) if manifest.merging_of(spec.variant) else None


def is_for_own_images(manifest: Manifest, variant: Variant) -> bool:
    """Whether it was made and judged with the user's images, as `tune`'s candidates always are."""
    if made := manifest.calibration_of(variant):
        return made.calibration != BUILT_IN
    merging = manifest.files[manifest.graph.onnx(FP32)].check
    return bool(variant.form) or (merging is not None and merging.reference != stored_reference(manifest))


def caveat(manifest: Manifest, variant: Variant, name: str | None) -> str | None:
    """For a lossy file whose calibration images were too narrow for it to hold on others."""
    if name is None or not is_for_own_images(manifest, variant):
        return None
    error, made = manifest.files[name].reference_noise or 0.0, manifest.quantization
    if error > FLOOR_ERROR and variant.name == "int8" and made and not made.fingerprints:
        return (  # An earlier release did not judge the images.
            f"INT8 is very far from PyTorch on the built-in photos (relative error {error:.2f}). "
            "At best it holds only for images like those that it was calibrated on: "
            f"make it again with {call('quantize', 'BUNDLE', calib='DIR')}."
        )
    if error > budget_of(manifest, variant).far:
        reason = f"on the built-in photos it is far from PyTorch (relative error {error:.2f})"
    elif variant.name == "int8" and made and made.built_in_added:
        reason = (
            "with those alone it was far from PyTorch on the built-in photos, "
            f"so {made.built_in_added} of these were added"
        )
    else:
        return None
    what = variant.precision.upper() if variant.is_quantized else "Token merging"
    return f"{what} holds only for images like yours, which it was made with: {reason}."


def record_caveats(draft: Draft, precision: Precision) -> None:
    """In the checks of that precision's lossy files. The last is also given as a warning."""
    last = None
    for name, file in draft.manifest.files.items():
        check = file.check if file.reference_noise is not None else None
        if check and check.precision == precision and (found := caveat(draft.manifest, check.variant, name)):
            draft.annotate([name], check.model_copy(update={"caveat": found}), file.reference_noise)
            last = found
    if last:
        warn(last)
