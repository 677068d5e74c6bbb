"""Zip archives, as `.npz` and `.pt` are: stored members are used in place, and bombs refused."""

import io
import struct
import zipfile
import zlib
from typing import IO, cast

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import MAPPED_FROM_BYTES, check_expansion, damaged, parsing

SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


class Archive:
    def __init__(self, data: memoryview) -> None:
        """`data` is the whole of a mapping or of some bytes, and neither is copied."""
        self._data, whole = data, cast("IO[bytes] | bytes", data.obj)
        with parsing("The zip archive"):
            self._zip = zipfile.ZipFile(io.BytesIO(whole) if isinstance(whole, bytes) else whole)
        self.names = self._zip.namelist()
        members = self._zip.infolist()
        check_expansion(len(data), sum(member.file_size for member in members))
        # The other methods cannot be told to stop at the size that was claimed.
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise InputError(
                "The archive is compressed by a method other than deflate. Unpack it, and load "
                "the files inside."
            )

    def head(self, name: str, length: int) -> memoryview:
        with parsing("The zip archive"), self._zip.open(name) as member:
            return memoryview(member.read(length))

    def member(self, name: str) -> memoryview:
        """A member's bytes. The checksum is verified, unless they are many and can be mapped."""
        with parsing("The zip archive"):
            info = self._zip.getinfo(name)
            with self._zip.open(name) as member:  # which checks the local header
                if info.compress_type != zipfile.ZIP_STORED:
                    return memoryview(member.read(info.file_size))
            lengths = _LOCAL_HEADER.unpack_from(self._data, info.header_offset)
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        data = self._data[start : start + info.file_size]
        # PyTorch can be told to write 0 in place of checksums.
        if len(data) < MAPPED_FROM_BYTES and info.CRC not in (0, zlib.crc32(data)):
            raise damaged(f"The checksum of {name!r} in the archive is wrong")
        return data
