"""Read and write scores as one safetensors file.

Each column is a tensor. The other fields are JSON in the tensor "text", since the header has a
size limit, and all maps are concatenated in the tensor "maps". The columns of regions have the
prefix "regions/", and the others then describe their frames.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dal3d.common.atomic_io import create_temporary_path, write_atomically
from dal3d.common.paths import PathLike, check_format_version

FORMAT_VERSION = 1
_REGION_FORMAT_VERSION = 2  # Only for files with regions, which version 1 would read as frames.
_REGION_PREFIX = "regions/"


class RegionTable(NamedTuple):
    """The arguments of `Scores.attach_regions`."""

    columns: dict[str, Tensor]
    size: float | None


def write_safetensors(
    path: PathLike,
    columns: dict[str, Tensor],
    fields: dict[str, Any],
    maps: list[Tensor] | None,
    regions: RegionTable | None,
) -> None:
    """Write `columns`, the JSON-serialisable `fields`, `maps` and `regions` atomically."""
    if regions is not None:
        columns = columns | {_REGION_PREFIX + name: t for name, t in regions.columns.items()}
        fields = fields | {"region_size": regions.size}
    tensors, addresses = {}, set()
    for name, column in columns.items():  # safetensors rejects tensors that share memory.
        storage = column.untyped_storage()
        is_shared = storage.data_ptr() in addresses or storage.nbytes() != column.nbytes
        tensors[name] = (column.clone() if is_shared else column).contiguous()
        addresses.add(storage.data_ptr())
    if maps is not None:
        fields = fields | {"map_shapes": [list(cells.shape) for cells in maps]}
        tensors["maps"] = torch.cat([torch.empty(0), *(cells.flatten() for cells in maps)])
    tensors["text"] = torch.frombuffer(bytearray(json.dumps(fields).encode()), dtype=torch.uint8)
    version = FORMAT_VERSION if regions is None else _REGION_FORMAT_VERSION
    metadata = {"dal3d": "scores", "version": str(version)}
    with write_atomically(path) as temporary:
        if regions is None:
            temporary.write_bytes(safetensors.torch.save(tensors, metadata))
        else:
            _stream_tensors(temporary, tensors, metadata)


def _stream_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write `tensors` to `path` without the two copies in memory that `save` makes."""
    # `save_file` makes a temporary file of its own, and a result that only its owner can read.
    with create_temporary_path(path) as directory:
        directory.mkdir()
        try:
            safetensors.torch.save_file(tensors, directory / "content", metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write scores in {path.parent}: {error}") from None
        shutil.copyfile(directory / "content", path)


def read_safetensors[T](path: PathLike, create_scores: Callable[..., T]) -> T:
    """Read `path` and return `create_scores(columns=..., **fields)`; raise if it is invalid."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("dal3d") != "scores":
                raise ValueError(f"{path} is a safetensors file, but holds no dal3d scores")
            if not (version := metadata.get("version", "")).isdecimal():
                raise ValueError(f"{path} is damaged: its format version is {version!r}")
            check_format_version(path, int(version), _REGION_FORMAT_VERSION)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a file of scores, or is truncated: {error}") from None
    try:
        return create_scores(columns=tensors, **_decode_fields(tensors))
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); score the frames again") from error


def _decode_fields(tensors: dict[str, Tensor]) -> dict[str, Any]:
    fields = json.loads(tensors["text"].numpy().tobytes())
    if not isinstance(ids := fields["ids"], list) or not set(map(type, ids)) <= {str, int}:
        raise ValueError("ids must be strings or integers")
    regions = None
    if "region_size" in fields:
        names = [name for name in tensors if name.startswith(_REGION_PREFIX)]
        columns = {name.removeprefix(_REGION_PREFIX): tensors.pop(name) for name in names}
        regions = RegionTable(columns, fields["region_size"])
    for table in [tensors] if regions is None else [tensors, regions.columns]:
        if any(len(t) != len(table["values"]) for name, t in table.items() if "/" in name):
            raise ValueError("each component must have a value for each id")
    maps = None
    if "map_shapes" in fields:
        shapes = [torch.Size(shape) for shape in fields["map_shapes"]]
        if len(shapes) != len(ids):
            raise ValueError("there must be a map for each id")
        flat_maps = tensors["maps"].split([shape.numel() for shape in shapes])
        maps = [cells.view(shape) for cells, shape in zip(flat_maps, shapes, strict=False)]
    settings = dict(fields["settings"])
    stored_names = settings.pop("class_names", None)  # Where `dal3d score` used to store them.
    return {
        "ids": ids,
        "maps": maps,
        "regions": regions,
        "drives": fields.get("drives"),
        "reasons": fields.get("reasons"),
        "class_names": fields.get("class_names") or stored_names or None,
        "input_digests": fields.get("input_digests"),
        "failed": dict(fields["failed"]),
        "plan": fields["plan"],
        "settings": settings,
    }
