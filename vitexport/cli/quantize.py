import vitexport
from vitexport.cli import options
from vitexport.cli.summary import show_files
from vitexport.cli.terminal import note, show


def quantize(
    bundle: options.BundleArgument = None,
    calib: options.Calib = None,
    min_agreement: options.MinAgreement = None,
) -> None:
    """Add INT8 to a bundle, within an accuracy budget.

    Example: vitexport quantize --calib photos --min-agreement 0.98
    """
    result = vitexport.quantize(options.resolve(bundle), calib=calib, min_agreement=min_agreement)
    show_files(result, ["int8"])
    show(f"Added INT8 to {result.path}")
    note(f"Next: vitexport bench {result.argument}, or vitexport trt {result.argument} --int8")
