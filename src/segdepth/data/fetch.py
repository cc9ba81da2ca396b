"""Downloads that resume and are checked."""

import logging
import os
import shutil
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from ssl import SSLError

from segdepth.core.errors import SegdepthError
from segdepth.core.progress import task
from segdepth.storage.files import writing
from segdepth.storage.fingerprint import file_digest
from segdepth.storage.manifest import FETCH, read_manifest
from segdepth.storage.run_dir import open_run_dir

log = logging.getLogger(__name__)
_MEGABYTE = 10**6
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Download:
    """A file to download, with its size in bytes and its checksum."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def partial_name(self) -> str:
        return f"{self.name}.part"


NYUV2 = Download(
    "https://horatio.cs.nyu.edu/mit/silberman/nyu_depth_v2/nyu_depth_v2_labeled.mat",
    2_972_037_809,
    "2d724b0c0ab358aa1ce5df855e5bd14a2279ab7202efe22f32a30d612dcb86aa",
)
DOWNLOADS = {"nyuv2": NYUV2}


def fetch(name: str, out: Path, *, overwrite: bool = False) -> Path:
    """Download a dataset into `out` and return its file. The file gets its name only once its checksum is right."""
    if name.lower() not in DOWNLOADS:
        raise SegdepthError(
            f"Cannot fetch {name!r}: only {', '.join(DOWNLOADS)} is free to download. "
            "Cityscapes needs an account at cityscapes-dataset.com."
        )
    download = DOWNLOADS[name.lower()]
    target = out / download.name
    if target.is_file() and _sha256(target) == download.sha256:
        return target
    if target.exists() and not overwrite:
        manifest = read_manifest(out)
        ours = manifest is not None and download.name in manifest.files
        remedy = "Pass --overwrite to download it again" if ours else "Move it, or choose another --out"
        raise SegdepthError(f"{target} is not the official file: its checksum differs. {remedy}.")
    with open_run_dir(out, FETCH, {"dataset": name.lower()}, overwrite=overwrite) as folder:
        complete, partial = folder.file(download.name), folder.file(download.partial_name)
        _complete(download, partial)
        if (found := _sha256(partial)) != download.sha256:
            partial.unlink()
            raise SegdepthError(
                f"What came from {download.url} has the SHA-256 {found}, not {download.sha256}, and was deleted. "
                "Run the command again."
            )
        partial.replace(complete)
    return target


def _complete(download: Download, partial: Path) -> None:
    """Download what `partial` lacks. A broken connection is retried for as long as each try gets further."""
    partial.touch()
    missing, free = download.size - partial.stat().st_size, shutil.disk_usage(partial.parent).free
    if missing > free:
        raise SegdepthError(
            f"{download.name} needs {missing // _MEGABYTE} MB more, and {partial.parent} has {free // _MEGABYTE} MB "
            "free. Make room, or choose another --out."
        )
    while (start := partial.stat().st_size) < download.size:
        reason: object = "the connection closed"
        try:
            _request_rest(download, partial, start)
        except (urllib.error.URLError, HTTPException, ConnectionError, TimeoutError, SSLError) as error:
            reason = error
        if partial.stat().st_size <= start:
            raise SegdepthError(
                f"Cannot download {download.url}: {reason}. Check the network and run the command again, "
                f"which resumes at {partial.stat().st_size // _MEGABYTE} of {download.size // _MEGABYTE} MB."
            )


def _request_rest(download: Download, partial: Path, start: int) -> None:
    request = urllib.request.Request(download.url, headers={"Range": f"bytes={start}-"} if start else {})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        position = start if response.status == 206 else 0  # a server may ignore the range and send everything
        _require_expected(download, response, position)
        progress = task(f"{download.name} (MB)", download.size // _MEGABYTE, position // _MEGABYTE)
        with writing(partial), partial.open("r+b") as file, progress as advance:
            file.seek(position)
            while block := response.read(min(_MEGABYTE, download.size - position)):
                file.write(block)
                advance((position + len(block)) // _MEGABYTE - position // _MEGABYTE)
                position += len(block)
            file.flush()
            os.fsync(file.fileno())


def _require_expected(download: Download, response: HTTPResponse, position: int) -> None:
    expected = download.size - position
    if response.length not in (None, expected):
        raise SegdepthError(
            f"{download.url} answers with {response.length} bytes instead of {expected}. A proxy or a login page "
            "may be in the way: open the address in a browser, and run the command again."
        )


def _sha256(path: Path) -> str:
    log.info(f"Checking the SHA-256 of {path}")
    return file_digest(path)
