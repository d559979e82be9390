"""Keep checkpoints behind a URI, such as one of S3, through pyarrow's filesystems.

An object store has no rename, so the manifest is the commit marker: it is written last and deleted first.
"""

import errno
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from tunekit.model.events import Position, Unit
from tunekit.store.checkpoints import MANIFEST, CheckpointError, open_checkpoint, write_checkpoint
from tunekit.system.background import call_within

T = TypeVar("T")

_BLOCK = 8 << 20
_SECONDS_PER_REQUEST = 30.0
_SLOWEST_BYTES_PER_SECOND = 200_000
_PAUSES = (1.0, 3.0, 9.0)


class StorageOutage(OSError):
    """The storage does not answer. That is not the trial's fault, and no other trial would fare better."""


@dataclass(frozen=True)
class Remote:
    """A file or folder behind a URI, which is used much like a `Path`."""

    uri: str

    def __truediv__(self, name: str) -> "Remote":
        """Return the entry of this name below here. The URI's options stay at its end."""
        base, mark, options = self.uri.partition("?")
        return Remote(f"{base.rstrip('/')}/{quote(name)}{mark}{options}")

    def __str__(self) -> str:
        return self.uri

    def read_bytes(self) -> bytes:
        """Return the file's content as it is stored. By default, pyarrow would unpack a file with a name like `.gz`."""

        def read(filesystem: Any, path: str) -> bytes:
            with filesystem.open_input_stream(path, compression=None) as source:
                return bytes(source.read())

        return self._request(read)

    def write_bytes(self, data: bytes) -> None:
        """Store a small file, such as the mark by which the driver and each node prove that they share `storage`.

        It is stored as it is. By default, pyarrow would pack a file with a name like `.gz`.
        """

        def write(filesystem: Any, path: str) -> None:
            with filesystem.open_output_stream(path, compression=None) as target:
                target.write(data)

        self._request(write)

    def unlink(self) -> None:
        self._request(lambda filesystem, path: filesystem.delete_file(path))

    def files(self) -> list[PurePosixPath]:
        """Return the paths of all files below here, relative to here."""
        from pyarrow.fs import FileSelector

        def find(filesystem: Any, path: str) -> list[PurePosixPath]:
            found = filesystem.get_file_info(FileSelector(path, allow_not_found=True, recursive=True))
            return [PurePosixPath(entry.path).relative_to(path) for entry in found if entry.is_file]

        return self._request(find)

    def write_checkpoint(
        self, scratch: Path, position: Position, fill: Callable[[Path], object], unit: Unit = "epoch"
    ) -> tuple["Remote", int]:
        """Let `fill` write a checkpoint in `scratch`, upload it to below here, and return its place and size."""
        with tempfile.TemporaryDirectory(dir=scratch) as staging:
            folder, size = write_checkpoint(Path(staging), position, fill, unit)
            checkpoint = self / folder.name
            for name in [*_names(folder / MANIFEST), MANIFEST]:
                (checkpoint / name)._copy(folder / name, is_upload=True)
        return checkpoint, size

    def fetch_checkpoint(self, scratch: Path) -> Path:
        """Download this checkpoint to a new folder in `scratch`, which the caller must still check for damage.

        An outage raises an `OSError` and no `CheckpointError`, so that it is not taken for damage.
        """
        folder = Path(tempfile.mkdtemp(dir=scratch))
        try:
            (self / MANIFEST)._copy(folder / MANIFEST, is_upload=False)
            for name in _names(folder / MANIFEST):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self / name)._copy(folder / name, is_upload=False)
        except FileNotFoundError:
            raise CheckpointError(f"cannot use the checkpoint {self}: it is gone, or a part of it is") from None
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"cannot use the checkpoint {self}: its manifest is unreadable ({error})") from None
        return folder

    def remove_checkpoint(self) -> None:
        """Delete this checkpoint. Its manifest goes first, so that half a checkpoint never passes for a whole one."""
        with suppress(FileNotFoundError):
            (self / MANIFEST).unlink()
        with suppress(FileNotFoundError):
            self._request(lambda filesystem, path: filesystem.delete_dir(path))

    def _copy(self, file: Path, is_upload: bool) -> None:
        """Upload or download the file. If the storage fails, try again a few times, and then raise an outage.

        An error of the local disk, or a file that the store does not have, is raised at once, as waiting would not cure
        it.
        """
        pauses = list(_PAUSES)
        while True:
            try:
                return self._copy_once(file, is_upload)
            except OSError as error:
                is_local = error.filename or error.errno == errno.ENOSPC
                is_missing = isinstance(error, FileNotFoundError) and not is_upload
                if is_local or is_missing:
                    raise
                if not pauses:
                    raise StorageOutage(f"the storage does not serve {self}: {error}") from None
                time.sleep(pauses.pop(0))

    def _copy_once(self, file: Path, is_upload: bool) -> None:
        """Upload or download the file, within a time that grows with its size."""

        def upload(filesystem: Any, path: str) -> None:
            with file.open("rb") as source, filesystem.open_output_stream(path, compression=None) as target:
                target.upload(source, _BLOCK)

        def download(filesystem: Any, path: str) -> None:
            with filesystem.open_input_stream(path, compression=None) as source, file.open("wb") as target:
                while block := source.read(_BLOCK):
                    target.write(block)

        if is_upload:
            self._request(upload, file.stat().st_size)
        else:
            file.unlink(missing_ok=True)  # A try that ran out of time may still be writing to it.
            size = self._request(lambda filesystem, path: filesystem.get_file_info(path).size or 0)
            self._request(download, size)

    def _request(self, call: Callable[[Any, str], T], size: int = 0) -> T:
        """Run `call` with this place's filesystem and path, within a time that allows for moving `size` bytes.

        The limit is tunekit's own, as pyarrow has none that holds for every store.
        """
        return call_within(_SECONDS_PER_REQUEST + size / _SLOWEST_BYTES_PER_SECOND, lambda: call(*self._open()))

    def _open(self) -> tuple[Any, str]:
        """Return pyarrow's filesystem for this URI, and the path in it. Only HDFS has paths that begin with a slash."""
        parts = urlsplit(self.uri)
        filesystem, top = _filesystem(parts._replace(path="/").geturl())
        path = f"{top.rstrip('/')}{unquote(parts.path)}".rstrip("/")
        if parts.scheme != "hdfs":
            path = path.lstrip("/")
        return filesystem, path


Place = Path | Remote


def place(text: str, start: Path) -> Place:
    """Return the place that the text names: a URI, or a path that may be relative to `start`."""
    if "://" in text:
        return Remote(text)
    return start / text


@contextmanager
def reading(checkpoint: Place) -> Iterator[Path]:
    """Give a checked local folder with the whole checkpoint, which is not removed before the block ends.

    With this, a local checkpoint and a remote one are read alike, for a result's `restore` or an upload to MLflow.
    """
    with tempfile.TemporaryDirectory() as scratch:
        try:
            folder = checkpoint.fetch_checkpoint(Path(scratch)) if isinstance(checkpoint, Remote) else checkpoint
        except OSError as error:
            raise CheckpointError(f"cannot fetch the checkpoint {checkpoint}: {error}") from None
        lock = open_checkpoint(folder)
        try:
            yield folder
        finally:
            lock.release()


@cache
def _filesystem(uri: str) -> Any:
    """Connect to the store at this URI, only once, and return its filesystem and the path of its top."""
    from pyarrow.fs import FileSystem

    if uri.startswith(("gs:", "gcs:")) and "retry_limit_seconds" not in uri:  # Its default is a quarter of an hour.
        separator = "&" if "?" in uri else "?"
        uri += f"{separator}retry_limit_seconds={_SECONDS_PER_REQUEST / 3:g}"
    return FileSystem.from_uri(uri)


def _names(manifest: Path) -> list[str]:
    """Return the files that a manifest lists. A name that leads outside the checkpoint is refused."""
    names = list(json.loads(manifest.read_text())["files"])
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise ValueError("it names a file outside the checkpoint")
    return names
