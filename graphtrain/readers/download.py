"""Finding a data set by name: under GRAPHTRAIN_DATA, in the cache, or else on the web."""

import http.client
import os
import urllib.error
import urllib.request
import zipfile
from pathlib import Path
from urllib.parse import quote, urlparse

from graphtrain.errors import InputError
from graphtrain.events import progress
from graphtrain.files import atomic, cache_folder

TU_SITE = "https://www.chrsmrrs.com/graphkerneldatasets"


def locate(name: str, url: str | None) -> Path:
    if Path(name).name != name or name.startswith("."):
        raise InputError(f"dataset.name={name} is not a name. For a file or folder, use dataset.path.")
    url = url or f"{TU_SITE}/{quote(name)}.zip"
    if urlparse(url).scheme not in ("http", "https"):
        raise InputError(f"dataset.url={url} must start with http:// or https://.")
    ending = "".join(Path(urlparse(url).path).suffixes[-2:]) or ".zip"
    root = os.environ.get("GRAPHTRAIN_DATA")
    for file in (name, name + ending, name + ending.removesuffix(".gz")) if root else ():
        if (path := Path(root or "").expanduser().absolute() / file).exists():
            return path
    target = cache_folder("downloads") / (name + ending)
    if not target.exists():
        with atomic(target) as staged:
            try:
                _fetch(url, staged, name)
                if ending == ".zip" and not zipfile.is_zipfile(staged):
                    raise http.client.HTTPException("what came is not a zip")
            except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
                folder = f"{root} (GRAPHTRAIN_DATA)" if root else "a folder named by GRAPHTRAIN_DATA"
                raise InputError(
                    f"Cannot download {name}: {getattr(error, 'reason', error)}. "
                    f"Check the name, or get {url} some other "
                    f"way and save it as {target}, or as {target.name} in {folder}."
                ) from error
    return target


def _fetch(url: str, path: Path, name: str) -> None:
    with urllib.request.urlopen(url, timeout=30) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        while data := response.read(2**16):
            file.write(data)
            progress(f"Downloading {name}", file.tell(), size or None, f"{file.tell() / 1e6:.1f} MB")
        if file.tell() < size:
            raise http.client.HTTPException(f"the connection broke after {file.tell():,} of {size:,} bytes")
