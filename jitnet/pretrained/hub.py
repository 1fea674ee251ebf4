"""The files of a published model, in a folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

from jitnet.core.errors import FileAccessError, FileFormatError, MissingFileError
from jitnet.core.extras import require
from jitnet.storage.files import PathLike, explained


class ModelFiles:
    """A file of the Hub is downloaded once. After that it is taken from the cache, without a request."""

    def __init__(self, name_or_folder: PathLike) -> None:
        self.name, path = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
        self._folder = path if path.is_dir() else None
        is_path = not isinstance(name_or_folder, str) or self.name.startswith((".", "~")) or path.is_absolute()
        if not self._folder and (is_path or len(path.parts) != 2):
            raise MissingFileError(
                f"There is no folder or file {self.name!r}. A model on the Hugging Face Hub needs its owner's name "
                "too, as in sentence-transformers/all-MiniLM-L6-v2."
            )

    def find(self, file: str) -> Path | None:
        if self._folder:
            return path if (path := self._folder / file).is_file() else None
        hub = require("huggingface_hub", "hub", "Downloading a model")
        try:
            try:
                listed = hub.get_cached_repo_tree(self.name)
            except hub.errors.CachedRepoTreeNotFoundError:
                hub.snapshot_download(self.name, allow_patterns="config.json")  # which also keeps the list of files
                listed = hub.get_cached_repo_tree(self.name)
            if all(each.path != file for each in listed):
                return None
            cached = hub.try_to_load_from_cache(self.name, file)
            return Path(cached if isinstance(cached, str) else hub.hf_hub_download(self.name, file))
        except Exception as error:  # its HTTP and Xet clients have errors of their own, which are not OSError
            kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
            raise kind(
                f"Cannot download {self.name}: {str(error).rstrip('.')}. Try again, or check the name."
            ) from error

    def path(self, file: str, hint: str = "") -> Path:
        if path := self.find(file):
            return path
        raise MissingFileError(f"{self.name} has no {file}. {hint}".strip())

    def weights(self, folder: str = "") -> Path:
        hint = "jitnet reads no pytorch_model.bin, which can hold code. Save the model again, as one safetensors file."
        return self.path(f"{folder}model.safetensors", hint)

    def settings(self, file: str, *, is_needed: bool = False) -> Any:
        """The contents of a JSON file, or an empty dict if there is none."""
        if not (path := self.path(file) if is_needed else self.find(file)):
            return {}
        try:
            with explained("read", path):
                return json.loads(path.read_bytes())
        except ValueError as error:
            raise FileFormatError(f"{file} of {self.name} is not JSON: {error}.") from None
