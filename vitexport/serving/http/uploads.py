"""POST /predict: an image or a video in, and the line of `predict --json` out."""

import io
from functools import partial
from typing import Annotated

from PIL import Image
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from vitexport.bundle import Preprocessing, first_fault
from vitexport.errors import InputError
from vitexport.media.cost import decoding_cost
from vitexport.media.kinds import Encoded
from vitexport.media.sources import Reader, read_rgb
from vitexport.predict.run import Run, Stream
from vitexport.predict.scheduler import Sample
from vitexport.serving.http.bodies import Part, as_base64, as_jpeg, json_with, read_file
from vitexport.serving.http.service import Service
from vitexport.tasks.drawing import PAGE_SIDE
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.task import Task

_MOST_PIXELS, _MOST_IN_A_FRAME = 65_000_000, 9_000_000
"""A phone's largest photos, and 4K."""
_DRAWING_BYTES = 20_000_000
_LINE_BYTES = 1000
"""For each of the model's values, any of which may become a labelled score in the reply."""
_FEW_CLASSES = 100
MOST_PROMPTS = 200


class Query(BaseModel, extra="forbid"):
    top: int
    threshold: float | None = None
    annotate: bool = False
    arrays: bool = False
    point: list[str] = []
    not_point: list[str] = []
    box: str | None = None
    prompts: Annotated[list[str], Field(max_length=MOST_PROMPTS)] = []


async def predict(service: Service, request: Request) -> Response:
    query, task, is_for_clips = _query(service, request), service.task, service.model.frames
    run = service.model.prompted(
        service.run.asking(query.top, query.threshold), query.point, query.not_point, query.box
    )
    if not query.annotate:  # The page shows the image first, and SAM encodes it meanwhile.
        run.require_prompt()
    with service.ticket(request) as ticket:
        content, name = await read_file(request, service.max_body, ticket.body, Query.model_fields)
        upload = Encoded(content, name, _MOST_IN_A_FRAME if is_for_clips else _MOST_PIXELS)
        fix = "Scale it down first" + ", or leave out arrays" * query.arrays
        needed = await service.aside(_needed_bytes, service, run, upload, query)
        await ticket.reserve(needed, str(upload), f"{fix}.")
        if query.prompts:
            run = await ticket.aside(partial(service.model.prompted, run, prompts=query.prompts))
        sample = await ticket.aside(_sample, run, upload)
        shown = await ticket.aside(_thumbnail, upload, run.reader.preprocessing) if query.annotate else None
        del content, upload
        ticket.body.hold(0)
        await service.infer([sample])

        def write() -> list[Part]:
            prediction = run.decode(sample)
            line, files = service.model.line(prediction), _arrays(task, prediction) if query.arrays else {}
            if shown:
                line["captions"] = task.captions(prediction)
                files["annotated"] = as_jpeg(task.draw(prediction, shown))
            return json_with(line, {key: as_base64(file) for key, file in files.items()})

        if run.analytics.then:  # One at a time, as for the first, since its own memory is not in the budget.
            async with service.second_model:
                with service.inferring():
                    return ticket.reply(await ticket.aside(write))
        # Ranking a few classes takes less time than handing it to a thread.
        is_quick = not (shown or task.has_image_sized_result or query.top > _FEW_CLASSES)
        return ticket.reply(write() if is_quick else await ticket.aside(write))


def _query(service: Service, request: Request) -> Query:
    given = request.query_params
    try:
        repeated = {name: given.getlist(name) for name in ("point", "not_point", "prompts")}
        return Query.model_validate({"top": service.run.top} | dict(given) | repeated)
    except ValidationError as error:
        raise InputError(
            f"The query is wrong at {first_fault(error)}.",
            f"It takes {', '.join(Query.model_fields)}. The image goes in the body.",
        ) from error


def _needed_bytes(service: Service, run: Run, upload: Encoded, query: Query) -> int:
    """From its header. Only a second model keeps the image until its result is made."""
    task, reader, then = service.task, run.reader, run.analytics.then
    # The picture to draw on, or to crop, is decoded exactly.
    decoding, size = decoding_cost(upload, Reader(reader.sizes) if query.annotate or then else reader)
    second = then.needed_bytes(size) if then else 0
    size = size if task.is_spatial and task.has_image_sized_result else (1, 1)
    sides = size, size[::-1]  # It may lie on its side.
    tasks = service.run.tasks.values()
    result = max(each.result_bytes(side, saved=query.arrays) for each in tasks for side in sides)
    values = max(each.flat.width for each in tasks) * (1 + len(query.prompts) // max(len(task.labels), 1))
    line = 0 if task.has_image_sized_result else _LINE_BYTES * values
    return max(decoding, second + result + line + _DRAWING_BYTES * query.annotate + 3 * service.sample_bytes)


def _sample(run: Run, upload: Encoded) -> Sample:
    """An image model takes it for an image unasked, since no room was claimed to open a video."""
    opened = run.reader.open(upload) if run.reader.preprocessing.frames else run.reader.frame(upload)
    return Stream(run, Prediction(upload.source, [])).middle(opened)


def _arrays(task: Task, prediction: Prediction) -> dict[str, bytes]:
    """The file that `predict -o` would write, under the key that would have its name."""
    if (key := prediction.array_name) is None:
        return {}
    task.save(prediction, content := io.BytesIO())
    return {key: content.getvalue()}


def _thumbnail(upload: Encoded, preprocessing: Preprocessing) -> Image.Image:
    image = read_rgb(upload, preprocessing)
    image.thumbnail((PAGE_SIDE, PAGE_SIDE))
    return image
