"""POST /predict: an image or a video in, and the line of `predict --json` out."""

import io
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from vitexport.bundle.records import first_fault
from vitexport.errors import InputError
from vitexport.media.bands import as_rgb
from vitexport.media.encoded import Encoded
from vitexport.media.preprocess import as_sample
from vitexport.media.samples import clips_of
from vitexport.serving.http.bodies import read_file
from vitexport.serving.http.replies import as_base64, as_jpeg, json_reply
from vitexport.serving.http.service import Service
from vitexport.tasks.prediction import Prediction

_MOST_PIXELS, _MOST_IN_A_FRAME = 65_000_000, 9_000_000
"""A phone's largest photos, and 4K. A clip's frames are all decoded at once."""
_DRAWN_SIZE = (960, 960)


class Query(BaseModel, extra="forbid"):
    top: int
    threshold: float | None
    annotate: bool = False
    arrays: bool = False


async def predict(service: Service, request: Request) -> Response:
    query, recipe = _query(service, request), service.manifest.preprocessing
    batcher = service.model._batcher(query.top, query.threshold)
    with service.admitting(request):
        content, name = await read_file(request, service.settings.max_body, Query.model_fields)
        upload = Encoded(content, name, _MOST_IN_A_FRAME if recipe.frames else _MOST_PIXELS)
        pending = await service.aside(service.sampler.prepare, upload)
        outputs = await service.infer([as_sample(pending.frames, recipe)])

        def reply() -> Response:
            prediction = batcher.decode(pending, outputs)
            line = service.model._line(prediction)
            line |= _arrays(service, prediction) if query.arrays else {}
            return json_reply(line | (_annotation(service, prediction, upload) if query.annotate else {}))

        # Ranking classes takes less time than handing it to a thread.
        return await service.aside(reply) if query.annotate or service.task.suffix else reply()


def _query(service: Service, request: Request) -> Query:
    defaults = {"top": service.settings.top, "threshold": service.settings.threshold}
    try:
        return Query.model_validate(defaults | dict(request.query_params))
    except ValidationError as error:
        raise InputError(
            f"The query is wrong at {first_fault(error)}.",
            f"It takes {', '.join(Query.model_fields)}. The image goes in the body.",
        ) from error


def _arrays(service: Service, prediction: Prediction) -> dict[str, str]:
    """The file that `predict -o` would write, under the key that would have its name."""
    if (key := prediction.array_name) is None:
        return {}
    service.task.save(prediction, content := io.BytesIO())
    return {key: as_base64(content.getvalue())}


def _annotation(service: Service, prediction: Prediction, upload: Encoded) -> dict[str, Any]:
    one_frame = service.manifest.preprocessing.model_copy(update={"frames": None})
    image = as_rgb(next(clips_of(upload, one_frame, 1))[0])
    image.thumbnail(_DRAWN_SIZE)
    drawn = service.task.draw(prediction, image)
    return {"annotated": as_base64(as_jpeg(drawn)), "captions": service.task.captions(prediction)}
