from pathlib import Path
from typing import Annotated

from typer import Argument

import vitexport
from vitexport import progress
from vitexport.bundle.names import (
    DEFAULT_HOST,
    DEFAULT_MAX_BODY,
    DEFAULT_MAX_QUEUE,
    DEFAULT_PORT,
    DEFAULT_TIMEOUT,
    TOKEN_VARIABLE,
)
from vitexport.cli import options, signals, summary
from vitexport.cli.options import option
from vitexport.cli.terminal import note, show, show_json


def serve(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="The bundle's folder.")],
    cameras: Annotated[
        list[str] | None,
        Argument(
            metavar="CAMERA",
            help=f"As for predict. By default, those in {options.CAMERAS}.",
            show_default=False,
        ),
    ] = None,
    host: Annotated[str, option("ADDRESS", "Where to listen. 0.0.0.0 is every network.")] = DEFAULT_HOST,
    port: Annotated[int, option("N", "The port, or 0 for any that is free.")] = DEFAULT_PORT,
    require_token: Annotated[
        bool, option(None, f"Whether clients need {TOKEN_VARIABLE}, which may be unset only on loopback.")
    ] = True,
    name: Annotated[
        str | None, option("TEXT", "The model's name under /v2. By default, the bundle's.")
    ] = None,
    top: options.Top = 5,
    threshold: options.Threshold = None,
    max_body: Annotated[float, option("MB", "The largest request.")] = DEFAULT_MAX_BODY,
    max_queue: Annotated[
        int, option("N", "How many whole requests may be queued.", min=1)
    ] = DEFAULT_MAX_QUEUE,
    every: options.Every = 1,
    hop: options.Hop = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    precision: options.OnePrecision = None,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
    decode: options.Decoding = "auto",
    as_json: options.Json = False,
) -> None:
    """Serve a bundle over HTTP, with a page that shows uploaded images and the cameras.

    It runs until Ctrl-C or SIGTERM. It is for one board; for a fleet, use pack --for triton.

    Example: vitexport serve exports/vit rtsp://camera.local/stream --port 8080
    """
    with progress.task("Loading the model"):
        server = vitexport.serve(
            bundle,
            *(cameras or options.cameras_in_environment()),
            host=host,
            port=port,
            require_token=require_token,
            name=name,
            top=top,
            threshold=threshold,
            max_body=max_body,
            max_queue=max_queue,
            every=every,
            hop=hop,
            timeout=timeout,
            precision=precision,
            backend=backend,
            threads=threads,
            decode=decode,
        )
    with signals.stopping() as stop, server:
        if as_json:
            show_json(server)
        else:
            note(f"Running {server.how}.")
            show(f"Serving {server.name} at {server.url}")
            header = f' -H "Authorization: Bearer ${TOKEN_VARIABLE}"' * server.needs_token
            note(f"Next: open that in a browser, or: curl{header} -F image=@IMAGE {server.url}/predict")
        server.wait(stop)
        note("Finishing the requests under way.")
    summary.show_cameras(dict(enumerate(server.cameras)), server.model.frames)
