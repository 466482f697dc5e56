"""`load` and `save`. docs/files.md has the formats."""

import pathlib
import zipfile
from typing import Any

import numpy as np

from jaxmdp.core.files import PathLike, atomic_write
from jaxmdp.core.inputs import to_native_byte_order
from jaxmdp.interop.arrays import Arrays
from jaxmdp.interop.transition_list import read_transition_list
from jaxmdp.models.processes import MDP, MRP, Data

_VERSIONS = 1, 2
_VERSION_KEY = "jaxmdp_format"
# A ZIP file starts with its first member, or with the end record if it has none.
_ZIP_SIGNATURES = b"PK\x03\x04", b"PK\x05\x06"
_SCALARS = {"kind": str, "dtype": str, "roundoff": float, "minimize": bool, "substochastic": bool}


def save(path: PathLike, mdp: MDP | MRP) -> None:
    """Write a model, or a batch, as a `.npz` archive. A failure leaves any older file as it was."""
    if isinstance(path, MDP | MRP):
        raise TypeError("the path comes first: save(path, mdp)")
    if pathlib.Path(path).suffix.lower() in (".csv", ".tsv", ".txt"):
        raise ValueError(f"save writes a .npz archive, so it will not write to {path}")
    arrays = Arrays.of(mdp)
    # Earlier releases can read any model that fits in format 1.
    version = 1 if arrays.transition_rewards is None else 2
    fields: dict[str, Any] = arrays._asdict() | {_VERSION_KEY: version}
    with atomic_write(path) as file:
        np.savez(file, **{name: value for name, value in fields.items() if value is not None})


def load(
    path: PathLike, discount: Data | None = None, *, terminal_if_unlisted: bool = False
) -> MDP | MRP:
    """Read a model that `save` wrote, or a CSV list of transitions.

    Args:
        path: The file.
        discount: Required for a CSV file, and must equal its `discount` column if it has one. For
            an archive, it replaces the saved one.
        terminal_if_unlisted: In a CSV file, let a state that is reached but has no rows of its own
            be terminal. By default that is an error, since a file that is cut short looks the same.

    Raises:
        ValueError: If the file is damaged or the model invalid. It names the line where it can.
    """
    return read_model(path, discount, terminal_if_unlisted, widen=False)


def read_model(
    path: PathLike, discount: Data | None, terminal_if_unlisted: bool, widen: bool
) -> MDP | MRP:
    """`load`, which with `widen` reads a float32 model as float64."""
    with open(path, "rb") as file:
        is_archive = file.read(4) in _ZIP_SIGNATURES or pathlib.Path(path).suffix.lower() == ".npz"
    try:
        if not is_archive:
            return read_transition_list(path, discount, terminal_if_unlisted)
        arrays = _read_archive(path)
        arrays = arrays if discount is None else arrays._replace(discount=discount)
        return (arrays._replace(dtype="float64") if widen else arrays).build()
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        # `zipfile` verifies the CRC only at the end of a member, which a corrupt header can skip.
        if member.read(1):
            raise ValueError(f"{name} is longer than its header declares")
    return to_native_byte_order(array)


def _read_archive(path: PathLike) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist() if f"{_VERSION_KEY}.npy" in archive.namelist() else []
            fields: dict[str, Any] = {
                name.removesuffix(".npy"): _read_member(archive, name) for name in names
            }
    # The ZIP parser, its decompressors and NumPy's header parser share no exception class.
    except Exception as error:
        raise ValueError(f"the archive is corrupt or truncated ({error})") from None
    if not fields:
        raise ValueError("this archive is not from jaxmdp.save. Save a spreadsheet as CSV first")
    if (version := fields.pop(_VERSION_KEY).tolist()) not in _VERSIONS:
        raise ValueError(
            f"it has format {version}, but this jaxmdp reads up to {_VERSIONS[-1]}. Upgrade it"
        )
    try:
        arrays = Arrays(**fields | {name: kind(fields[name]) for name, kind in _SCALARS.items()})
    except (KeyError, TypeError) as error:
        raise ValueError(f"the archive lacks a field, or has a stray one ({error})") from None
    if arrays.kind not in ("MDP", "MRP"):
        raise ValueError(f"the archive holds an unknown kind of model, {arrays.kind!r}")
    return arrays
