"""Opens text files in their encoding."""

import codecs
import io
import re
from itertools import islice
from pathlib import Path
from typing import IO

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.compression import DECOMPRESSORS, read_bytes
from pyro_vbc.errors import InputError, warn

_CANDIDATES = (
    *("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "iso8859-2", "koi8-r"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
_WESTERN_ODDS = 1.6
_WESTERN_CONFIDENCE = 0.02
"""Windows-1252 is by far the commonest, so its confidence is multiplied by these odds, and has this floor.

A few accented words fit its neighbours as well, and symbols such as € or ° fit no language at all.
"""
_SAMPLE_LINES = 5000
_DEFAULT_OPTIONS = ReadOptions()


def open_text(path: Path, encoding: str) -> IO[str]:
    """Opens a plain or compressed text file, in the encoding that `encoding_of` gave."""
    if encoding == "utf-8":
        encoding = "utf-8-sig"  # skips a byte order mark, if there is one
    opener = DECOMPRESSORS.get(path.suffix.lower(), open)
    return opener(path, "rt", encoding=encoding, newline="")


def encoding_of(path: Path, options: ReadOptions = _DEFAULT_OPTIONS) -> str:
    """The encoding that the user named, or else the detected one. The whole file decodes in it."""
    data = read_bytes(path)
    if options.encoding:
        encoding = _codec_name(options.encoding)
        if not _decodes(data, encoding):
            raise InputError(f"{path} is not text in {options.encoding}")
        return encoding
    # A short file says little about its encoding, so that of the training file goes first.
    trained = options.training_layout.get("encoding") or options.training_layout.get("detected_encoding")
    start = data[:1000]
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or start.count(0) > len(start) / 4
    for known in ("utf-8", trained):
        if known and not is_wide and _decodes(data, known):
            return _codec_name(known)
    detected = _detect(data if is_wide else _cells_beyond_ascii(data))
    if detected is None or not _decodes(data, detected):
        raise InputError(
            f"{path} is not text in any usual encoding: save it as UTF-8, or pass --encoding; "
            "a table of another format can be saved as .csv or .parquet"
        )
    if not detected.startswith("utf"):
        warn(f"{path} is not UTF-8 and is read as {detected}; if its letters look wrong, pass --encoding")
    return detected


def _detect(sample: bytes) -> str | None:
    import chardet

    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=_CANDIDATES, compat_names=False
    )
    confidence = {guess["encoding"]: guess["confidence"] for guess in guesses}
    if _decodes(sample, "cp1252"):
        confidence["cp1252"] = max(_WESTERN_ODDS * confidence.get("cp1252", 0), _WESTERN_CONFIDENCE)
    return max(confidence, key=confidence.__getitem__)


def _cells_beyond_ascii(data: bytes) -> bytes:
    """The distinct cells that show the encoding. Among a table's digits, they would be lost."""
    lines = islice((line for line in io.BytesIO(data) if not line.isascii()), _SAMPLE_LINES)
    cells = re.split(rb"[\n\r\t,;]", b"".join(lines))
    return b" ".join(dict.fromkeys(cell for cell in cells if not cell.isascii()))


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeError:
        return False
    return True


def _codec_name(encoding: str) -> str:
    """Python's standard name for a text encoding."""
    try:
        codec = codecs.lookup(encoding).name.replace("-sig", "")
        "".encode(codec)  # refuses codecs that are not for text, such as base64
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"there is no encoding {encoding!r}: --encoding takes names such as cp1251"
        ) from error
    return codec
