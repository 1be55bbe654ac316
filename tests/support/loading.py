"""Loading a model as `export` does, without the time that tracing takes."""

import warnings

from vitexport import VitexportWarning
from vitexport.models import loading
from vitexport.models.request import Request, Source


def opened(source, **options):
    is_text = isinstance(source, str)
    request = Request(Source.parse(source) if is_text else Source("module", "m"), **options)
    with loading.opened(request, source) as model:
        return model


def opened_with_notes(source, **options):
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        model = opened(source, **options)
    return model, "\n".join(str(note.message) for note in notes if note.category is VitexportWarning)


def pipeline_of(predictor):
    (pipeline,) = predictor.pipelines
    return pipeline
