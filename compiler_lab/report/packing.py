"""A report's JSON as compressed base64, which is how notebooks and pages hold it.

Jupyter would write the JSON one value to a line. xz sees further back than gzip, which halves the size of
a model with repeated layers; gzip is for a Python that was built without `lzma`. Their first bytes differ.
"""

from __future__ import annotations

import base64
import gzip
import zlib
from importlib.util import find_spec
from typing import Any

from compiler_lab.report.codec import MAX_BYTES, damaged

_GZIP_MAGIC = b"\x1f\x8b"


def pack(text: str) -> str:
    if find_spec("_lzma") is None:
        return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()
    import lzma

    return base64.b64encode(lzma.compress(text.encode(), check=lzma.CHECK_CRC32, preset=1)).decode()


def unpack(packed: bytes) -> bytes:
    """It stops just past the largest size that a report may have."""
    try:
        data = base64.b64decode(packed)
        decoder = zlib.decompressobj(wbits=31) if data.startswith(_GZIP_MAGIC) else _xz_decoder()
        text = decoder.decompress(data, MAX_BYTES + 1)
    except Exception as error:  # Each decoder has its own kind.
        raise damaged(f"its data cannot be decompressed ({error})") from None
    if not decoder.eof and len(text) <= MAX_BYTES:
        raise damaged("its data cannot be decompressed, as it has been cut short")
    return text


def _xz_decoder() -> Any:
    import lzma

    return lzma.LZMADecompressor(memlimit=MAX_BYTES)
