"""Published weights, fetched once into a cache that never holds half a file."""

import http.client
import io
import os
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from vitexport import progress
from vitexport.atomic import replacing
from vitexport.bundle import sha256
from vitexport.errors import InputError, MachineError, VitexportError, first_line, opt
from vitexport.models.checkpoints.reading import read_checkpoint
from vitexport.models.registry import HubRepository, Release
from vitexport.models.request import Request

Published = Release | HubRepository

_TIMEOUT_SECONDS = 30
_MISSING_OR_PRIVATE = (401, 403, 404)


def url_of(source: Published) -> str:
    """The address as it is shown and recorded: without any password."""
    url = urlsplit(_url_with_password(source))
    return url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()


def _cached(source: Published) -> Path | None:
    if isinstance(source, HubRepository):
        found = huggingface_hub.try_to_load_from_cache(source.name, source.file)
        return Path(found) if isinstance(found, str) else None
    path = cache_folder() / source.file
    return path if path.is_file() else None


def fetch(source: Published, *, offline: bool = False) -> Path:
    if path := _cached(source):
        return _verified(source, path)
    if offline:
        raise InputError(f"{source.file} of {source.name} is not on this machine.", "Export it again.")
    with progress.task(f"Downloading {source.file}") as update:
        if isinstance(source, HubRepository):
            return _verified(source, _fetch_from_hub(source, update))
        return _fetch_release(source, update)


def fetch_named(source: HubRepository, offline: bool) -> Path:
    """From a repository that the user named, so that one which is not there is bad input."""
    try:
        return fetch(source, offline=offline)
    except errors.HFValidationError as error:
        raise InputError(
            f"{source.name} is neither a folder nor a repository's name.", "Check it."
        ) from error
    except MachineError as error:
        cause = error.__cause__
        while cause is not None and not isinstance(cause, errors.HfHubHTTPError):
            cause = cause.__cause__
        if cause is not None and cause.response.status_code in _MISSING_OR_PRIVATE:
            raise InputError(
                f"There is no folder {source.name}, and the Hub offers no {source.file} of that name.",
                "Check the name. A private or gated repository needs: hf auth login",
            ) from error
        raise


def fetch_if_there(request: Request, name: str) -> Path | None:
    """A file that an `hf:` folder or repository may lack."""
    path = Path(request.source.name, name)
    if path.is_absolute():
        return path if path.is_file() else None
    # A model that is in the cache needs no network to learn which settings it lacks.
    with suppress(VitexportError if path.suffix == ".json" else InputError):
        return fetch_named(HubRepository(request.source.name, name), request.offline)
    return None


def cache_folder() -> Path:
    if chosen := os.environ.get("VITEXPORT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vitexport"


def _verified(source: Published, path: Path, is_kept: bool = True) -> Path:
    """Against the published hash, or else its first use's. A repository that a user names may change."""
    if isinstance(source, HubRepository) and not source.sha256:
        return path
    found, record = sha256(path), cache_folder() / f"{source.file}.sha256"
    wanted = source.sha256 or (record.read_text("ascii", "replace").strip() if record.is_file() else None)
    if not wanted:
        with suppress(OSError):  # A cache may be shared, and read-only.
            record.write_text(f"{found}\n")
    elif found != wanted:
        known = "its publisher's is" if source.sha256 else "at its first use it was"
        # The Hub's cache holds a link to the file, and would only link it again.
        again = f"Delete {path.resolve()} to download it again" if is_kept else "Try again"
        accept = f"pass it as {opt.checkpoint('FILE')}" if source.sha256 else f"delete {record}"
        raise MachineError(
            f"{path if is_kept else url_of(source)} has the SHA-256 {found}, and {known} {wanted}.",
            f"{again}, and check any mirror in {source.mirror_variable}. "
            f"If you trust the new file, {accept}.",
        )
    return path


def _url_with_password(source: Published) -> str:
    if isinstance(source, HubRepository):
        return huggingface_hub.hf_hub_url(source.name, source.file)
    return f"{(os.environ.get(source.mirror_variable) or source.folder).rstrip('/')}/{source.file}"


def _fetch_release(source: Release, update: progress.Update) -> Path:
    target = cache_folder() / source.file
    try:
        with replacing(target) as partial:
            _download(source, partial, update)
            # A proxy's login page also arrives as "200 OK", and must not be cached.
            read_checkpoint(partial, name="what it sent")
            _verified(source, partial, is_kept=False)
    except InputError as error:
        raise _unavailable(source, error.cause.rstrip(".")) from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _unavailable(source, first_line(error)) from error
    return target


def _download(source: Release, target: Path, update: progress.Update) -> None:
    url, given = url_of(source), urlsplit(_url_with_password(source))
    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    if given.username:
        user, password = (unquote(part or "") for part in (given.username, given.password))
        passwords.add_password(None, url, user, password, is_authenticated=True)
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
    with opener.open(url, timeout=_TIMEOUT_SECONDS) as response, target.open("wb") as file:
        total = int(response.headers.get("Content-Length") or 0) or None
        while block := response.read(1 << 18):
            file.write(block)
            update(file.tell(), total)
        if total and file.tell() < total:
            raise ConnectionError(f"the connection broke after {file.tell():,} of {total:,} bytes")
        file.flush()
        os.fsync(file.fileno())


def _fetch_from_hub(source: HubRepository, update: progress.Update) -> Path:
    class Forwarded(tqdm):
        """Hands the hub's progress to our listener in place of drawing it."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            update(int(self.n), self.total and int(self.total))

    try:
        return Path(huggingface_hub.hf_hub_download(source.name, source.file, tqdm_class=Forwarded))
    except Exception as error:  # The hub passes on the errors of whichever HTTP client it uses.
        raise _unavailable(source, first_line(error.__cause__ or error)) from error


def _unavailable(source: Published, reason: str) -> MachineError:
    return MachineError(
        f"Cannot download {url_of(source)} ({reason}).",
        f"Fetch it on another machine and pass {opt.checkpoint('FILE')}, name a mirror in "
        f"{source.mirror_variable}, or pass {opt.random_weights(True)} to try the tools without it.",
    )
