"""`vitexport.serve`."""

import math
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from vitexport import names
from vitexport.api.load import load
from vitexport.backends.runner import Closable
from vitexport.bundle import StrPath, bundle_folder
from vitexport.errors import InputError, opt
from vitexport.extras import SERVING, require
from vitexport.media.live.cameras import FileCamera, parse_cameras
from vitexport.media.preprocess import require_rgb
from vitexport.names import Anchor, BackendOption, Decode, Precision
from vitexport.predict.analytics import Analytics
from vitexport.predict.mqtt import Publisher
from vitexport.predict.predictor import Prompts, Then
from vitexport.results import Result
from vitexport.serving.contents import model_name
from vitexport.serving.http.access import Access, url_of
from vitexport.tasks.classes import Classes
from vitexport.tasks.prompting import Numbers
from vitexport.tasks.regions import Regions

if TYPE_CHECKING:
    from vitexport.serving.http.cameras import Cameras
    from vitexport.serving.http.service import Service

_SPARE_DESCRIPTORS, _DESCRIPTORS_A_CAMERA = 96, 16
"""Clients never get these. A connection that has been dropped keeps its own for a moment."""
_PAUSE = 0.1


class Server(Closable, Result):
    """It runs on threads of its own until it is closed."""

    def __init__(
        self,
        service: "Service",
        access: Access,
        listener: socket.socket,
        cameras: "Cameras",
        timeout: float,
    ) -> None:
        from vitexport.serving.http.app import create_app
        from vitexport.serving.http.connections import HttpServer

        self.url, self.name, self.how = url_of(listener), service.name, service.how
        self.needs_token = access.token is not None
        self._service, self._cameras, self._stop = service, cameras, Event()
        self.model, self.cameras = service.model, self._cameras.stats
        spare = _SPARE_DESCRIPTORS + _DESCRIPTORS_A_CAMERA * len(self.cameras)
        self._http = HttpServer(create_app(self._service, self._cameras, access), listener, spare=spare)
        tasks = [self._http.run, *[partial(self._cameras.run, self._stop, timeout)] * bool(self.cameras)]
        self._threads = [Thread(target=self._run, args=(task,), daemon=True) for task in tasks]
        for thread in self._threads:
            thread.start()
        while not (self._http.started or self._service.fault):
            time.sleep(0.01)

    def wait(self, stop: Event | None = None) -> None:
        """Until `stop` is set or it is closed. If the GPU has failed, that error is raised."""
        while not (self._service.fault or self._stop.is_set() or (stop and stop.is_set())):
            time.sleep(_PAUSE)
        if self._service.fault:
            raise self._service.fault

    def close(self) -> None:
        """It takes no more requests, and finishes those that it has."""
        self._stop.set()
        self._cameras.broadcast.close()
        self._http.should_exit = True
        for thread in self._threads:
            thread.join()
        self._service.close()
        self.model.close()

    def json_fields(self) -> dict[str, Any]:
        about = {"url": self.url, "model": self.name, "how": self.how, "needs_token": self.needs_token}
        return about | {"cameras": [each.source for each in self.cameras]} | self.model.caveats

    def _run(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            self._service.fault = self._service.fault or error


def serve(
    bundle: StrPath,
    *cameras: StrPath,
    host: str = names.DEFAULT_HOST,
    port: int = names.DEFAULT_PORT,
    require_token: bool = True,
    name: str | None = None,
    top: int = 5,
    threshold: float | None = None,
    max_body: float = names.DEFAULT_MAX_BODY,
    max_queue: int = names.DEFAULT_MAX_QUEUE,
    every: int = 1,
    hop: int | None = None,
    timeout: float = names.DEFAULT_TIMEOUT,
    precision: Precision | None = None,
    backend: BackendOption = "auto",
    threads: int | None = None,
    decode: Decode = "auto",
    points: Iterable[Numbers] | None = None,
    not_points: Iterable[Numbers] | None = None,
    box: Numbers | None = None,
    prompts: Prompts | None = None,
    classes: Classes | None = None,
    track: bool = False,
    line: Regions | None = None,
    zone: Regions | None = None,
    anchor: Anchor = "middle",
    then: "Then | None" = None,
    mqtt: str | None = None,
    reuse: bool = True,
) -> Server:
    """Start serving a bundle over HTTP, and return once it answers. The options are the command's.

    Clients need the token in VITEXPORT_TOKEN if that is set, and it must be set unless `host` is a loopback
    address. `max_body` is in megabytes. A video file among the cameras plays in a loop.
    """
    if not (0 < max_body < math.inf and max_queue >= 1):
        raise InputError(
            f"{opt.max_body} and {opt.max_queue} must leave room for a request.", "Pass numbers above 0."
        )
    name, sources = model_name(name, bundle_folder(bundle)), parse_cameras(cameras, timeout, takes_files=True)
    if not cameras and (track or line or zone):
        raise InputError(
            f"{opt.track}, {opt.line} and {opt.zone} are for a server's cameras, and it has none.",
            "Name a camera, or a video file to play in a loop.",
        )
    access = Access.settle(host, port, require_token=require_token)
    for module in SERVING:
        require(module, extra="serve")
    from vitexport.serving.http.cameras import Cameras
    from vitexport.serving.http.service import Service

    with ExitStack() as cleanup:
        listener = cleanup.enter_context(access.listen())
        # Uploaded clips share no time steps.
        model = load(bundle, precision=precision, backend=backend, threads=threads, streaming=bool(cameras))
        cleanup.enter_context(model)
        run = model.configure(top, threshold, decode, every, hop)
        run = model.prompted(run, points, not_points, box, prompts)
        run = model.analysing(run, classes, track, line, zone, anchor, then, len(sources))
        if sources:
            require_rgb(sources[0].name, run.require_prompt().reader.preprocessing)
        for index, each in enumerate(sources):
            for region in run.analytics.regions_of(index):
                if isinstance(each, FileCamera):  # A camera's size is known only with its first frame.
                    region.require_inside(each.size, each.name)
        for_uploads = replace(run, analytics=Analytics(then=run.analytics.then))
        run = model.reusing(run, is_live=True) if reuse and sources else run
        service = Service(model, for_uploads, name, round(max_body * 1e6), max_queue)
        cleanup.callback(service.close)
        if publisher := Publisher.open(mqtt, run.analytics):
            cleanup.enter_context(publisher)
        server = Server(service, access, listener, Cameras(sources, run, service, publisher), timeout)
        cleanup.pop_all()
    return server
