"""Finds a Hugging Face checkpoint's files and reads them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors

import stridewise as sw


class ModelError(Exception):
    """Something about the model that the user can mend; the message says how."""


def fetch(model: str, patterns: Sequence[str]) -> Path:
    """The folder that holds the model's files of these patterns, downloading them if need be."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise ModelError(f"{model} is not a folder. Pass the folder that holds config.json.")
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # the client's errors have no common base
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ModelError(
            f"could not download {model}: {reason}\n"
            "Check the name and the network (a gated model needs `hf auth login`), or pass "
            "--model a folder with config.json, tokenizer.json and the .safetensors files."
        ) from error


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not path.exists() and not required:
        return {}
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"could not read {path}: {error}. Fetch the model again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object. Fetch the model again.")
    return content


class Weights:
    """The tensors of a folder's safetensors files, read one at a time."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        shards = read_json(index, required=False).get("weight_map", {})
        if not isinstance(shards, dict):
            raise ModelError(f"{index} does not map tensors to files. Fetch the model again.")
        self._files: dict[str, Any] = {}
        for name in sorted(set(map(str, shards.values()))) or ["model.safetensors"]:
            try:
                file = safetensors.safe_open(folder / name, framework="numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise ModelError(
                    f"could not read {folder / name}: {error}. Fetch the model again, or save it "
                    "in the safetensors format."
                ) from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], device: str) -> sw.Tensor:
        if name not in self._files:
            raise ModelError(f"the weights lack {name}. Check that they belong to config.json.")
        tensor = sw.asarray(self._files[name].get_tensor(name), device=device)
        if tensor.shape != shape:
            raise ModelError(
                f"{name} has shape {tensor.shape}, and config.json implies {shape}. Check that "
                "they belong together."
            )
        return tensor
