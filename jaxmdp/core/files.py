"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator
from typing import BinaryIO

PathLike = str | os.PathLike[str]
_UNSUPPORTED_ERRNOS = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP


@contextlib.contextmanager
def atomic_write(path: PathLike, exclusive: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is complete and on disk.

    With `exclusive`, a file that is there by then stays, and `FileExistsError` is raised. On a file
    system without hard links, `path` is then empty for a moment before it is complete.
    """
    target = pathlib.Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    draft = target.with_name(f".jaxmdp-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            _sync_file(file)
        if exclusive:
            try:
                target.hardlink_to(draft)
                return
            except (OSError, NotImplementedError):
                # Exclusive creation raises FileExistsError too, and needs no hard links.
                target.open("xb").close()
        elif target.exists():
            # Some file systems have fixed modes, and refuse chmod.
            with contextlib.suppress(OSError, NotImplementedError):
                shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _sync_file(file: BinaryIO) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
