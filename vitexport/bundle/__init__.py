"""The bundle: its records, opening it, and changing it as one step. Other packages import from here."""

from vitexport.bundle.atomic import claim, replacing
from vitexport.bundle.graphs import MODEL, Array, DataType, Graph, Tensors, TensorSpec, filled, weights_name
from vitexport.bundle.manifest import Manifest, size_key
from vitexport.bundle.preprocessing import Preprocessing, format_size, nearest
from vitexport.bundle.reading import (
    RANDOM_WEIGHTS,
    Bundle,
    Floats,
    Pixels,
    StrPath,
    bundle_folder,
    newest_bundle,
    open_bundle,
    read_bundle,
    reopen_bundle,
    sha256,
    warn_untrained,
)
from vitexport.bundle.records import (
    MAX_BATCH,
    MAX_FRAMES,
    Check,
    Fp8,
    Merging,
    Postprocessing,
    Quantization,
    Record,
    Size,
    Start,
    Step,
    Tuning,
    Weights,
    first_fault,
)
from vitexport.bundle.steps import A_FILE, A_MODULE, conversion_step, step_of
from vitexport.bundle.variants import (
    BUILDABLE,
    FP32,
    INT8,
    INT8_FALLBACK,
    UNMERGED,
    Form,
    Variant,
    one_precision,
)
from vitexport.bundle.writing import Draft, creating, editing, require_free
