"""The bundle. Other packages import it from here."""

# isort: off
# What bundle.json records.
from .manifest import METADATA_KEY, Description, Manifest, size_key
from .graphs import FP16, MODEL, Array, DataType, Graph, Tensors, TensorSpec, TextTower, filled, weights_name
from .preprocessing import Preprocessing, format_size, nearest
from .records import Check, Fp8, Merging, Postprocessing, Pruning, Quantization, Start, Step, Tuning, Weights
from .records import MAX_BATCH, MAX_FRAMES, AnswerCheck, Record, Size, Training, first_fault
from .reuse import Reuse
from .variants import BUILDABLE, FP32, INT8, INT8_FALLBACK, UNMERGED, Form, Variant, one_precision

# Opening one.
from .reading import Bundle, bundle_folder, newest_bundle, open_bundle, read_bundle, reopen_bundle
from .reading import RANDOM_WEIGHTS, Floats, Pixels, StrPath, sha256, warn_untrained

# Changing one, as one step.
from .writing import Draft, creating, editing, require_free
from .steps import A_FILE, A_MODULE, conversion_step, step_of
