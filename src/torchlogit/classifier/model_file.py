"""One safetensors file: tensors, and versioned JSON under one key. See docs/model-format.md."""

import hashlib
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from torchlogit.errors import ModelFileError
from torchlogit.runtime import files

FORMAT_VERSION = 2
FILE_NAME = "model.safetensors"
UNFINISHED = "unfinished"  # the folder in which a run works until it is complete
_KEY = "torchlogit"


def write(path: files.PathLike, tensors: dict[str, Tensor], model: dict[str, Any]) -> None:
    import safetensors.torch  # here, so that fitting alone does not need it

    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {"format_version": FORMAT_VERSION, "sha256": _digest(tensors, model), "model": model}
    try:
        content = safetensors.torch.save(tensors, {_KEY: json.dumps(header)})
    except safetensors.SafetensorError as error:
        raise ModelFileError(f"Cannot save {path}: {error}. Use fewer levels or words.") from None
    files.write(path, content)


def read(path: files.PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`path` is the file, or the run folder that holds it."""
    import safetensors

    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    if not file.is_file():
        message = f"There is no model at {file}."
        if (Path(path) / UNFINISHED).is_dir():
            message += f" That run did not finish: torchlogit train --resume {path}"
        raise ModelFileError(message)
    try:
        with safetensors.safe_open(file, "pt") as opened:
            text = (opened.metadata() or {}).get(_KEY)
            if text is None:
                raise ModelFileError(f"{file} is a safetensors file, but not a torchlogit model.")
            # Clones, because loaded tensors map the file and would change with it.
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
        header = json.loads(text)
        if header["format_version"] > FORMAT_VERSION:
            raise ModelFileError(
                f"{file} has format version {header['format_version']}, and this torchlogit reads "
                f"up to {FORMAT_VERSION}. Upgrade torchlogit."
            )
        if header["sha256"] != _digest(tensors, header["model"]):
            raise damaged(file, "its checksum does not match")
        model = (
            header["model"] if header["format_version"] > 1 else _from_version_1(header["model"])
        )
    except (
        safetensors.SafetensorError,
        OSError,
        ValueError,
        KeyError,
        TypeError,
        RuntimeError,
    ) as error:
        raise damaged(file, error) from None
    return tensors, model


def damaged(path: files.PathLike, cause: object) -> ModelFileError:
    return ModelFileError(f"{path} is damaged, or is not a torchlogit model ({cause}).")


def _from_version_1(model: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had an intercept in every model, and no offsets, trials or soft labels."""
    added = {
        "soft": False,
        "trials": None,
        "offset": None,
        "has_trials": False,
        "has_offset": False,
    }
    return model | {"intercept": True, "reading": model["reading"] | added}


def _digest(tensors: dict[str, Tensor], model: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(model).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
