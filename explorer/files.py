"""Atomic file writes, and detection of a file's format from its contents."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import zipfile
from pathlib import Path

from explorer.errors import ExplorerError


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Writes a file that the user named. An existing file keeps its permissions and symlinks."""
    try:
        given = Path(path).expanduser()
        if given.exists() and not given.is_file():  # a pipe or a device must not be replaced
            given.write_bytes(data)
        elif given.exists() and not os.access(given, os.W_OK):
            raise PermissionError(errno.EACCES, "It is read-only")
        else:
            replace(Path(os.path.realpath(given)), data, like=given)
    except (OSError, ValueError, RuntimeError) as error:
        raise ExplorerError(
            f"{os.fspath(path)!r} could not be written: {getattr(error, 'strerror', error)}. "
            "Choose a file in a folder that exists and can be written to."
        ) from None


def replace(
    path: Path, data: bytes, *, mode: int = 0o666, like: Path | None = None, sync: bool = True
) -> None:
    """Writes a temporary file and renames it to `path`. It gets the owner and permissions of `like`
    if that exists, or else `mode`. Without `sync`, it may not survive a power cut."""
    model = like if like and like.is_file() else None
    temporary = path.with_name(f"draft-{secrets.token_hex(6)}{path.suffix[:16]}")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(temporary, flags, 0o600 if model else mode), "wb") as file:
            if model:
                copy_permissions(model, temporary)
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def copy_permissions(source: Path, target: Path) -> None:
    """Gives `target` the owner, group and mode of `source`, as far as this user may."""
    status = source.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):  # only root can give a file away
        with contextlib.suppress(OSError, AttributeError):  # Windows has no owners of this kind
            os.chown(target, *owner)
    with contextlib.suppress(PermissionError):  # a file system that has no modes
        shutil.copystat(source, target)  # with access control lists
    os.utime(target)


_MAGIC_BYTES = {
    b"ML\xefR": "MLIR bytecode",
    b"\x89PNG": "a picture",
    b"%PDF": "a PDF",
    b"GGUF": "a GGUF checkpoint",
    b"\x89HDF": "an HDF5 file",
    b"\x80\x02": "a pickle",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
    b"version https://git-lfs": "a Git LFS pointer",
    b"\x08": "an ONNX model",  # its first field, the version of the format
}
_ZIP_MEMBERS = {
    "archive_format": "a .pt2 archive",
    "serialized_exported_program.json": "a .pt2 archive",
    "constants.pkl": "a TorchScript archive",
    "data.pkl": "a checkpoint from torch.save",
    "module.fb": "an IREE module",
}


def kind_of_file(path: Path) -> str | None:
    """Returns the file's format in words, such as "a PDF", or None if it is not recognised."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        return next((kind for name, kind in _ZIP_MEMBERS.items() if name in names), "a zip archive")
    if start[4:10] == b'\0\0\0\0{"':
        return "a safetensors checkpoint"
    known = (kind for first, kind in _MAGIC_BYTES.items() if start.startswith(first))
    return next(known, None if start else "an empty file")
