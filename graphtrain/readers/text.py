"""The one place where bytes become text."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from graphtrain.errors import InputError
from graphtrain.readers.archives import check_unpacked_size

BLOCK_CHARACTERS = 8_000_000


def blocks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text in blocks of whole lines, each line ended by a line feed."""
    try:
        with io.TextIOWrapper(_open(path), encoding or _encoding(path)) as file:
            size = 0
            while block := file.read(BLOCK_CHARACTERS):
                block += file.readline(8 * BLOCK_CHARACTERS)
                if "\0" in block:
                    raise UnicodeError("it holds zero bytes")
                if not block.endswith("\n") and file.read(1):
                    raise InputError(f"{path} has a line of more than {8 * BLOCK_CHARACTERS:,} characters.")
                block, size = block if size else block.removeprefix("\ufeff"), size + len(block)
                if path.suffix.lower() == ".gz":
                    check_unpacked_size(path, size)
                yield block if block.endswith("\n") else block + "\n"
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"Cannot read {path} as text: {error}. Save it as UTF-8, or name its encoding with dataset.encoding."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Get a new copy.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    for block in blocks(path, encoding):
        yield from io.StringIO(block)


def _open(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _encoding(path: Path) -> str:
    """What Excel and Notepad write: UTF-16 with its mark, UTF-8, or else Windows-1252."""
    decoder, size = codecs.getincrementaldecoder("utf-8")(), 0
    with _open(path) as file:
        while data := file.read(BLOCK_CHARACTERS):
            if not size and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                return "utf-16"
            size += len(data)
            if path.suffix.lower() == ".gz":
                check_unpacked_size(path, size)
            try:
                decoder.decode(data)
            except UnicodeDecodeError:
                return "cp1252"
    return "cp1252" if decoder.getstate()[0] else "utf-8"
