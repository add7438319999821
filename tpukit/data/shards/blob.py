"""A file, local or remote, read by ranges. It holds nothing open, so a read can be retried."""

import errno
import io
from typing import Any

from tpukit.data import files
from tpukit.errors import Error


class Blob(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self.path, self._offset = path, 0
        self._system, self._inner = files.file_system(path)
        size = files.patiently(lambda: self._system.info(self._inner), path)["size"]
        if size is None:
            raise Error(f"The server does not give the size of {files.shown(path)}. Download it.")
        self.size = int(size)

    def between(self, start: int, stop: int) -> bytes:
        """These bytes. There are fewer only at the end of the file."""
        if (stop := min(stop, self.size)) <= start:
            return b""

        def fetch() -> bytes:
            content: bytes = self._system.cat_file(self._inner, start=start, end=stop)
            if len(content) < stop - start:
                raise OSError(errno.EIO, f"got {len(content):,} of {stop - start:,} bytes")
            return content

        if len(content := files.patiently(fetch, self.path)) > stop - start:
            raise Error(
                f"The server of {files.shown(self.path)} cannot send part of a file, which "
                "streaming needs. Download the file, or put it in a bucket."
            )
        return content

    def read(self, size: int | None = -1) -> bytes:
        stop = self.size if size is None or size < 0 else self._offset + size
        content = self.between(self._offset, stop)
        self._offset += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, self.size)[whence]
        return self._offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
