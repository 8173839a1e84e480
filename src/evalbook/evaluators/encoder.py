"""Embeds text on this machine, with a sentence-transformers model in ONNX form."""

import functools
import json
import os
import re
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalbook.errors import DataError, UsageError

MAX_TOKENS = 256
"""The longest input of all-MiniLM-L6-v2. A longer text is embedded in pieces."""

_WEIGHTS = ("onnx/model.onnx", "model.onnx")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_loading = threading.Lock()


class Encoder:
    def __init__(self, tokenizer: Path, weights: Path) -> None:
        import onnxruntime
        import tokenizers

        onnxruntime.disable_telemetry_events()
        settings = json.loads(tokenizer.read_bytes()) | {"truncation": None, "padding": None}
        loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        # From tokenizers 1.0, a tokenizer is compiled before it encodes.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        self._session = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._markers = self._tokenizer.encode("").ids

    def embed(self, text: str) -> NDArray[np.float64]:
        """The mean of the tokens' vectors, over the whole text."""
        text = text.encode(errors="replace").decode()  # The tokenizer refuses lone surrogates.
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        size = MAX_TOKENS - len(self._markers)
        pieces = [ids[start : start + size] for start in range(0, len(ids) or 1, size)]
        lengths = [len(piece) or 1 for piece in pieces]
        mean: NDArray[np.float64] = np.average(list(map(self._embed_piece, pieces)), 0, lengths)
        return mean

    def _embed_piece(self, piece: list[int]) -> Any:
        ids = np.array([[*self._markers[:-1], *piece, *self._markers[-1:]]], dtype=np.int64)
        offered = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        vectors = self._session.run(None, {name: offered[name] for name in self._inputs})[0][0]
        return np.atleast_2d(vectors).mean(axis=0, dtype=np.float64)


def require_source(model: str) -> None:
    if not Path(model).is_dir() and not _HUB_NAME.fullmatch(model):
        raise UsageError(
            f"model={model!r} is neither a folder nor a name on the Hugging Face Hub, such as "
            "'Xenova/all-MiniLM-L6-v2'. For an endpoint's model, pass its client as llm=."
        )


def encoder_for(model: str) -> Encoder:
    with _loading:  # Concurrent runs share one download and one session.
        return _load(model, os.getpid())


@functools.lru_cache(maxsize=4)
def _load(model: str, pid: int) -> Encoder:
    # Both libraries report their use unless told otherwise before they are imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    files = _in_folder(Path(model)) if Path(model).is_dir() else _from_hub(model)
    try:
        return Encoder(*files)
    except Exception as error:  # Neither library has one class of error.
        raise DataError(f"The embedding model {model!r} cannot be loaded: {error}") from error


def _in_folder(folder: Path) -> tuple[Path, Path]:
    weights = next((folder / each for each in _WEIGHTS if (folder / each).is_file()), None)
    if weights is None or not (folder / "tokenizer.json").is_file():
        raise DataError(f"The folder {folder} needs tokenizer.json, and {' or '.join(_WEIGHTS)}.")
    return folder / "tokenizer.json", weights


def _from_hub(model: str) -> tuple[Path, Path]:
    import huggingface_hub

    def fetch(filename: str) -> Path:
        cached = huggingface_hub.try_to_load_from_cache(model, filename)
        if isinstance(cached, str):  # Once it is here, the Hub is not contacted again.
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(model, filename))

    try:
        return fetch("tokenizer.json"), fetch(_WEIGHTS[0])
    except Exception as error:  # The class depends on the HTTP library of the Hub's release.
        raise DataError(
            f"The embedding model {model!r} is no folder, and could not be downloaded. Check its "
            f"name and the network, or pass a folder with tokenizer.json and {_WEIGHTS[0]}. "
            f"{type(error).__name__}: {error}"
        ) from error
