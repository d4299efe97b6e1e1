"""A JSON document and a list of arrays, in one netCDF file that is written atomically and ends in a checksum."""

import hashlib
import io
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from copula_ppl.storage._versions import FORMAT_VERSION

FORMAT = "copula-ppl model"

ARRAY_KINDS = set("biufcmMSU")
"""The kinds of NumPy array that are stored as they are."""

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_CHECKSUM_PREFIX = b"copula-ppl sha256:"
_TRAILER_SIZE = len(_CHECKSUM_PREFIX) + hashlib.sha256().digest_size
_MAX_CHUNK_LENGTH = 2**17


def write_file(path: Path, document: dict[str, Any], arrays: list[np.ndarray], attributes: dict[str, str]) -> None:
    import h5netcdf

    locations, variables = _pack_arrays(arrays)
    text = json.dumps(document | {"arrays": locations}, separators=(",", ":"), allow_nan=False)
    variables["json"] = np.frombuffer(text.encode(), np.uint8)
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        file.attrs.update({"format": FORMAT, "format_version": FORMAT_VERSION, **attributes})
        for name, values in variables.items():
            file.dimensions[f"{name}_position"] = len(values)
            chunks = (min(len(values), _MAX_CHUNK_LENGTH),)
            file.create_variable(
                name, (f"{name}_position",), data=values, chunks=chunks, compression="gzip", shuffle=True
            )
    # HDF5 ignores what follows its data, and checks little of it: damage can crash it, or pass unnoticed.
    buffer.seek(0, os.SEEK_END)
    buffer.write(_compute_trailer(buffer.getvalue()))
    _write_atomically(path, buffer.getvalue())


def read_file(path: Path) -> tuple[int, dict[str, Any], list[np.ndarray]]:
    """Return the format version, the document and the arrays."""
    import h5netcdf

    path_str = repr(str(path))
    foreign_message = f"{path_str} is not a model that copula-ppl saved."
    corrupt_message = f"{path_str} is truncated or corrupted, or was changed after it was saved. Copy or save it again."
    with open(path, "rb") as handle:
        magic_bytes = handle.read(len(_HDF5_MAGIC))
        if magic_bytes != _HDF5_MAGIC:
            raise ValueError(corrupt_message if _HDF5_MAGIC.startswith(magic_bytes) else foreign_message)
        handle.seek(0)
        content = handle.read()
    trailer = content[-_TRAILER_SIZE:]
    is_intact = trailer == _compute_trailer(memoryview(content)[:-_TRAILER_SIZE])
    if trailer.startswith(_CHECKSUM_PREFIX) and not is_intact:
        raise ValueError(corrupt_message)
    try:
        attributes = _read_attributes(content)
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(corrupt_message) from error
    version = attributes.get("format_version")
    if str(attributes.get("format")) != FORMAT or not isinstance(version, np.integer) or version < 1:
        raise ValueError(foreign_message)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path_str} has the format version {version}, from {attributes.get('written_by')}, and this release reads "
            f"up to version {FORMAT_VERSION}. Upgrade copula-ppl."
        )
    if not is_intact:
        raise ValueError(corrupt_message)
    with h5netcdf.File(io.BytesIO(content), "r") as file:
        variables = {key: variable[...] for key, variable in file.variables.items()}
    document = json.loads(variables["json"].tobytes())
    return int(version), document, [_unpack_array(location, variables) for location in document.pop("arrays")]


def _read_attributes(content: bytes) -> dict[str, Any]:
    import h5py

    with h5py.File(io.BytesIO(content), "r") as file:
        attributes = {key: np.ravel(file.attrs.get(key, ())) for key in ("format", "format_version", "written_by")}
    return {key: values[0] for key, values in attributes.items() if len(values) == 1}


def _compute_trailer(content: bytes | memoryview) -> bytes:
    return _CHECKSUM_PREFIX + hashlib.sha256(content).digest()


def _pack_arrays(arrays: list[np.ndarray]) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Return each array's location, and one flat variable per dtype, since a variable costs kilobytes.

    Equal arrays share a location. The memory order is kept, because the rounding of a sum or a product depends on it.
    """
    locations: list[dict[str, Any]] = []
    arrays_by_type: dict[str, list[np.ndarray]] = {}
    sizes: dict[str, int] = {}
    offsets: dict[tuple[str, bytes], int] = {}
    for array in arrays:
        axes = np.argsort([-abs(stride) for stride in array.strides], kind="stable").tolist()
        flat_array = array.transpose(axes).astype(array.dtype.newbyteorder("<"), copy=False).ravel()
        location = {"dtype": flat_array.dtype.str, "shape": array.shape, "axes": axes}
        if flat_array.dtype.kind not in "iu" and flat_array.dtype.str not in ("<f4", "<f8"):
            flat_array = flat_array.view(np.uint8)  # Types that netCDF lacks.
        if flat_array.size:
            name = flat_array.dtype.name
            key = name, hashlib.sha256(flat_array.data).digest()
            if key not in offsets:
                offsets[key] = sizes.get(name, 0)
                sizes[name] = offsets[key] + flat_array.size
                arrays_by_type.setdefault(name, []).append(flat_array)
            location |= {"variable": name, "start": offsets[key], "stop": offsets[key] + flat_array.size}
        locations.append(location)
    return locations, {name: np.concatenate(chunks) for name, chunks in arrays_by_type.items()}


def _unpack_array(location: dict[str, Any], variables: dict[str, np.ndarray]) -> np.ndarray:
    dtype = np.dtype(location["dtype"])
    axes = location["axes"]
    if "variable" not in location:
        return np.zeros(location["shape"], dtype)
    flat_array = (
        variables[location["variable"]][location["start"] : location["stop"]]
        .view(dtype)
        .astype(dtype.newbyteorder("="))
    )
    return flat_array.reshape([location["shape"][axis] for axis in axes]).transpose(np.argsort(axes).tolist())


def _write_atomically(path: Path, content: bytes) -> None:
    """Write a temporary file beside the resolved `path`, and rename it to that path, with the same permissions."""
    target_path = Path(os.path.realpath(path))
    if not target_path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {str(path)!r}: there is no directory {str(target_path.parent)!r}.")
    if target_path.exists() and not target_path.is_file():
        raise ValueError(f"path must be the name of a file, but {str(path)!r} is a directory or a device.")
    temporary_path = target_path.with_name(f".{target_path.name[:32]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(temporary_path, "xb") as handle:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            handle.write(content)
            handle.flush()
            os.fsync(handle.fileno())
        os.replace(temporary_path, target_path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # The user never named the temporary file.
    finally:
        temporary_path.unlink(missing_ok=True)
