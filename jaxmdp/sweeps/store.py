"""Finished chunks, as a folder of Parquet files. docs/sweeps.md has the format.

There are no locks. The first job to write the manifest fixes the sweep and its chunks, and each
chunk appears whole or not at all, so two jobs can at worst write the same numbers twice.
"""

import contextlib
import functools
import json
import pathlib
import re
import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jaxlib.version
import numpy as np

from jaxmdp.core.files import PathLike, atomic_write
from jaxmdp.core.programs import digest_arrays
from jaxmdp.sweeps.computation import Columns, Computation

_VERSION, _VERSION_KEY = 1, "jaxmdp_sweep_format"
# Readers of Parquet pass over names that begin like this.
_MANIFEST = "_sweep.json"
_CHUNKS = "chunk-*.parquet"
# What operating systems and file servers add to a directory, in lowercase.
_SYSTEM_FILES = frozenset(
    [
        "#recycle",
        "#snapshot",
        "$recycle.bin",
        "@eadir",
        "desktop.ini",
        "ehthumbs.db",
        "icon\r",
        "lost+found",
        "system volume information",
        "thumbs.db",
    ]
)
_MANIFEST_TIMEOUT_SECONDS = 2.0
# The manifest keys that identify the code which computed a chunk.
_PROVENANCE_KEYS = "release", "settings", "computation", "run_id"
# JAX options that change results. A learner or a solve reads them only during lowering.
_RESULT_SETTINGS = re.compile("gumbel|matmul_precision|prng_impl|random|threefry_partitionable")

type Manifest = dict[str, Any]


class Chunk(NamedTuple):
    """The contents of a chunk file whose checksum matches."""

    manifest: Manifest
    columns: dict[str, np.ndarray]
    """Each column, with lists flattened."""
    provenance: Manifest
    """The manifest, or the `_PROVENANCE_KEYS` of a job that accepted an unverified store."""

    def get_results(self) -> Columns:
        """Return the outputs and `failed`, each with a first axis of members."""
        member_count = len(self.columns["member"])
        return [
            self.columns.get(name, np.empty(0, dtype)).reshape(member_count, *shape)
            for name, dtype, shape in self.manifest["outputs"]
        ]


class StoreReader:
    """Read-only access to a store, which needs no function."""

    manifest: Manifest

    def __init__(self, path: PathLike) -> None:
        self.path = pathlib.Path(path)
        if (manifest := self._find_manifest()) is None:
            raise FileNotFoundError(f"{self.path} is not a sweep store: it has no {_MANIFEST}")
        self._check_format(manifest)
        self.manifest = manifest

    def starts(self) -> list[int]:
        """The first member of each chunk that has a file."""
        numbers = (file.stem.removeprefix("chunk-") for file in self.path.glob(_CHUNKS))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def read_chunk(self, start: int) -> Chunk | None:
        """Read the chunk whose first member is `start`, unless it is missing or corrupt."""
        chunk = _read_chunk(self._file(start))
        if chunk is None:
            return None
        if chunk.manifest != self.manifest:
            raise self.refusal(f"a file from another sweep, {self._file(start).name}")
        return chunk if chunk.columns["member"][0] == start else None

    def iterate_chunks(self) -> Iterator[Chunk]:
        """Yield every valid chunk, in order."""
        return filter(None, map(self.read_chunk, self.starts()))

    def refusal(self, contents: str) -> ValueError:
        """The error for a folder that is not this sweep's."""
        return ValueError(
            f"{self.path} holds {contents}. It is left as it is: use another store, or delete it"
        )

    def _file(self, start: int) -> pathlib.Path:
        return self.path / _CHUNKS.replace("*", f"{start:019}")

    def _find_manifest(self) -> Manifest | None:
        if (manifest := _read_manifest(self.path / _MANIFEST)) is not None:
            return manifest
        # Every chunk has a copy of the manifest.
        chunks = filter(None, map(_read_chunk, self.path.glob(_CHUNKS)))
        return next((chunk.manifest for chunk in chunks), None)

    def _check_format(self, manifest: Manifest) -> None:
        if (version := manifest.get(_VERSION_KEY)) != _VERSION:
            raise self.refusal(f"format {version}, but this jaxmdp reads {_VERSION}")


class Store(StoreReader):
    """The store of one sweep. Opening it makes it, or checks that it is this sweep's.

    `run_id` is the same on all hosts of one call to `sweep`, and differs between calls.
    """

    def __init__(
        self,
        path: PathLike,
        computation: Computation,
        chunk_size: int,
        run_id: int,
        accept_unverified: bool,
    ) -> None:
        self.path, self.computation = pathlib.Path(path), computation
        columns = list(zip(computation.names, computation.types, strict=True))
        for name, found in columns:
            if found.dtype.kind not in "biuf":
                raise TypeError(f"{name} is {found.dtype}, which a store cannot hold. Convert it")
        self._accept_unverified = accept_unverified
        self.external_primitives = computation.find_external_primitives()
        self._expected: Manifest = {
            _VERSION_KEY: _VERSION,
            "axes": [[*axis] for axis in computation.members.sizes.items()],
            "params": computation.members.digest(),
            "outputs": [[name, found.dtype.name, [*found.shape]] for name, found in columns],
            "computation": computation.digest(),
            "release": _release(),
            "settings": _get_result_settings(),
            # External code is known to be the same only within one call.
            "run_id": f"{run_id:x}" if self.external_primitives else None,
            "chunk_size": chunk_size,
        }
        self.path.mkdir(parents=True, exist_ok=True)
        self.manifest = self._load_or_create_manifest()
        self.chunk_size: int = self.manifest["chunk_size"]
        self.is_verified = self._explain_unverified(self.manifest) is None
        """Whether the manifest proves that this computation created the store."""

    def read(self, start: int) -> Columns | None:
        """A chunk's results, unless it is missing or damaged."""
        if (chunk := self.read_chunk(start)) is None:
            return None
        self._check_provenance(chunk.provenance)
        return chunk.get_results()

    def write(self, start: int, results: Columns) -> None:
        """Add a chunk."""
        import pyarrow as pa
        import pyarrow.parquet

        def as_column(x: np.ndarray) -> Any:
            flat = pa.array(x.ravel())
            return flat if x.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, x[0].size)

        columns = self.computation.members.labels(start, start + len(results[0]))
        columns |= {
            name: x for name, x in zip(self.computation.names, results, strict=True) if x.size
        }
        text = json.dumps(self.manifest)
        metadata = {"jaxmdp_sweep": text, "jaxmdp_crc32": _checksum(text, columns)}
        if not self.is_verified:
            # Otherwise the job that created the store would take this chunk for its own.
            provenance = {key: self._expected[key] for key in _PROVENANCE_KEYS}
            metadata["jaxmdp_provenance"] = json.dumps(provenance)
        table = pa.table({name: as_column(x) for name, x in columns.items()}, metadata=metadata)
        plain = {"compression": None, "use_dictionary": False, "write_statistics": False}
        try:
            with atomic_write(self._file(start)) as file:
                pyarrow.parquet.write_table(table, file, **plain)
        except OSError as error:
            error.add_note(
                f"Finished chunks are safe in {self.path}. Run again to go on from them."
            )
            raise

    def _load_or_create_manifest(self) -> Manifest:
        file = self.path / _MANIFEST
        if (manifest := _read_manifest(file)) is not None:
            return self._check_manifest(manifest)
        if (manifest := self._find_manifest()) is None:
            manifest = _wait_for_manifest(file) or self._expected
        self._check_manifest(manifest)
        for other in self.path.glob("[!._]*"):
            is_expected = other.match(_CHUNKS) or other.name.lower() in _SYSTEM_FILES
            if not is_expected and not file.exists():
                raise self.refusal(f"other files, such as {other.name}")
        is_corrupt = file.exists() and _read_manifest(file) is None
        with contextlib.suppress(FileExistsError), atomic_write(file, not is_corrupt) as output:
            output.write(json.dumps(manifest, indent=1).encode())
        if (manifest := _wait_for_manifest(file)) is None:
            raise OSError(f"another job did not finish writing {file}. Run again to replace it")
        return self._check_manifest(manifest)

    def _check_manifest(self, manifest: Manifest) -> Manifest:
        def differs(*keys: str) -> bool:
            return any(manifest.get(key) != self._expected[key] for key in keys)

        self._check_format(manifest)
        if differs("axes", "params"):
            raise self.refusal("a sweep over other parameters")
        # Digests are comparable only under the same release and settings.
        if differs("outputs") or (differs("computation") and not differs("release", "settings")):
            raise self.make_stale_error("the results of another computation")
        self._check_provenance(manifest)
        return manifest

    def _check_provenance(self, provenance: Manifest) -> None:
        if not self._accept_unverified and (reason := self._explain_unverified(provenance)):
            error = self.make_stale_error(f"results that cannot be verified: {reason}")
            raise ValueError(
                f"{error}. If fn still computes the same results, pass accept_unverified=True "
                "to resume from them"
            )

    def _explain_unverified(self, provenance: Manifest) -> str | None:
        """Say why this computation is not provably the one in `provenance`, or return None."""
        expected = self._expected
        if (release := provenance.get("release")) != expected["release"]:
            return f"they are from another release ({release}; this is {expected['release']})"
        stored, current = provenance.get("settings") or {}, expected["settings"]
        for name in sorted(stored | current):
            if stored.get(name) != current.get(name):
                return f"they have {name}={stored.get(name)}, which is now {current.get(name)}"
        if provenance.get("computation") != expected["computation"]:
            return "some chunks were added by another computation"
        if provenance.get("run_id") != expected["run_id"]:
            return f"fn calls {', '.join(self.external_primitives)}, whose code cannot be compared"
        return None

    def make_stale_error(self, contents: str) -> ValueError:
        """Build the error for valid results that this computation must not reuse."""
        return ValueError(
            f"{self.path} holds {contents}. The store is unchanged. To read it, call "
            f"load_sweep({str(self.path)!r}). To recompute it, delete it or use another store"
        )


def _read_manifest(file: pathlib.Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(file.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return None


def _wait_for_manifest(file: pathlib.Path) -> Manifest | None:
    """Read a manifest, which is briefly empty while a job creates it without hard links."""
    deadline = time.monotonic() + _MANIFEST_TIMEOUT_SECONDS
    while file.exists() and not file.stat().st_size and time.monotonic() < deadline:
        time.sleep(0.01)
    return _read_manifest(file)


def _read_chunk(file: pathlib.Path) -> Chunk | None:
    """Read a chunk file, or return None if it is missing or corrupt."""
    import pyarrow as pa
    import pyarrow.parquet

    try:
        data = file.read_bytes()
    except FileNotFoundError:
        return None
    try:
        table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        arrays = (column.combine_chunks() for column in table.columns)
        flat = (x.flatten() if pa.types.is_nested(x.type) else x for x in arrays)
        columns = {name: np.asarray(x) for name, x in zip(table.column_names, flat, strict=True)}
        text, checksum = (
            table.schema.metadata[f"jaxmdp_{key}".encode()] for key in ("sweep", "crc32")
        )
        is_sound = checksum.decode() == _checksum(text.decode(), columns)
        provenance = json.loads(table.schema.metadata.get(b"jaxmdp_provenance", text))
    except (pa.ArrowException, KeyError, OSError, TypeError, ValueError):
        return None
    return Chunk(json.loads(text), columns, provenance) if is_sound else None


def _checksum(manifest: str, columns: dict[str, np.ndarray]) -> str:
    total = zlib.crc32(manifest.encode())
    for name, column in columns.items():
        total = zlib.crc32(np.ravel(column).data, zlib.crc32(name.encode(), total))
    return f"{total:08x}"


def _get_result_settings() -> dict[str, str]:
    options = sorted(jax.config.values.items())
    return {name: str(value) for name, value in options if _RESULT_SETTINGS.search(name)}


@functools.cache
def _release() -> str:
    """What a function's operations depend on, besides the function."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    source = digest_arrays(np.fromfile(file, np.uint8) for file in files)
    return f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}, jaxmdp {source[:16]}"
