"""Which code this user has asked to have run, so that `check` may run it again.

A bundle holds no code, but it names the file that made its model. One from a stranger must not be able
to make us run anything, so the record of consent is kept in the user's cache and not in the bundle.
"""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vitexport.bundle import sha256
from vitexport.models.checkpoints.download import cache_folder
from vitexport.models.request import Request, Source


def remember(request: Request) -> None:
    if request.runs_code:
        with suppress(OSError):  # Without it `check` compares with fp32.onnx, and says so.
            (record := _record(request)).parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    if request.transform:  # The model alone is loaded without it.
        remember(replace(request, transform=None))


def with_earlier_consent(request: Request) -> Request | None:
    """The request with the consent once given for these very files. None if it lacks some that it needs."""
    for checkpoint in (bool(request.checkpoint), False):
        for remote in (True, False):
            trusting = replace(request, trust_checkpoint=checkpoint, trust_remote_code=remote)
            if not trusting.runs_code or _record(trusting).exists():
                return trusting
    return None


def _record(request: Request) -> Path:
    source = request.source
    files, names = request.code_files, [str(source)]
    if isinstance(request.transform, Source):
        names.append(str(request.transform))
    if request.trust_remote_code and Path(source.name).is_absolute():
        files += sorted(Path(source.name).glob("*.py"))
    if request.trust_checkpoint and request.checkpoint:
        files.append(request.checkpoint)
    consent = (*names, request.trust_checkpoint, request.trust_remote_code, *map(sha256, files))
    return cache_folder() / "trusted" / hashlib.sha256(ascii(consent).encode()).hexdigest()
