"""One safetensors file: tensors, and versioned JSON under one key. See docs/model-format.md."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchlogit.errors import ModelFileError
from torchlogit.results.classifier.migrations import STEPS, migrated
from torchlogit.runtime import files

FORMAT_VERSION = 5
FILE_NAME = "model.safetensors"
UNFINISHED = "unfinished"  # the folder in which a run works until it is complete
_KEY = "torchlogit"
_LONGEST_METADATA = 2**25  # characters; escaped again they stay under safetensors' limit of 100 MB
_LENGTH_BYTES = 8  # with which a safetensors file begins


def write(path: files.PathLike, tensors: dict[str, Tensor], model: dict[str, Any]) -> None:
    import safetensors.torch  # here, so that fitting alone does not need it

    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {"format_version": FORMAT_VERSION, "sha256": _digest(tensors, model), "model": model}
    text = json.dumps(header)
    if len(text) > _LONGEST_METADATA:  # as with very many levels or words
        tensors[_KEY] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        text = json.dumps({"format_version": FORMAT_VERSION})
    files.write(path, safetensors.torch.save(tensors, {_KEY: text}))


def read(path: files.PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`path` is the file, or the run folder that holds it."""
    import safetensors

    file = file_of(path)
    if not file.is_file():
        message = f"There is no model at {file}."
        if (files.expanded(path) / UNFINISHED).is_dir():
            message += f" That run did not finish: torchlogit train --resume {path}"
        raise ModelFileError(message)
    try:
        tensors, header = _contents(file)
        if header["format_version"] > FORMAT_VERSION:
            raise ModelFileError(
                f"{file} has format version {header['format_version']}, and this torchlogit reads "
                f"up to {FORMAT_VERSION}. Upgrade torchlogit."
            )
        if header["format_version"] not in (*STEPS, FORMAT_VERSION):
            raise damaged(file, f"no release wrote format version {header['format_version']}")
        if header["sha256"] != _digest(tensors, header["model"]):
            raise damaged(file, "its checksum does not match")
        model = migrated(header["model"], header["format_version"])
    except (
        safetensors.SafetensorError,
        OSError,
        ValueError,
        KeyError,
        TypeError,
        RuntimeError,
        AttributeError,
    ) as error:
        raise damaged(file, error) from None
    return tensors, model


def file_of(path: files.PathLike) -> Path:
    path = files.expanded(path)
    return path / FILE_NAME if path.is_dir() else path


def _contents(file: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The metadata is taken out by hand: safetensors once wrote more of it than it will read."""
    import safetensors.torch

    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > file.stat().st_size:
            raise ValueError("it does not begin as a safetensors file does")
        index = json.loads(stream.read(length))
        text = index.pop("__metadata__", {}).get(_KEY)
        if text is None:
            raise ModelFileError(f"{file} is a safetensors file, but not a torchlogit model.")
        start = json.dumps(index).encode()
        content = len(start).to_bytes(_LENGTH_BYTES, "little") + start + stream.read()
    tensors = safetensors.torch.load(content)
    if _KEY in tensors:
        text = tensors.pop(_KEY).numpy().tobytes()
    return tensors, json.loads(text)


def damaged(path: files.PathLike, cause: object) -> ModelFileError:
    cause = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
    return ModelFileError(f"{path} is damaged, or is not a torchlogit model ({cause}).")


def _digest(tensors: dict[str, Tensor], model: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(model).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
