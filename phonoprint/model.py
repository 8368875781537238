"""A trained model and its file: a NumPy `.npz` archive of named parts, never a pickle."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import msgspec
import numpy as np

from phonoprint.data.inventory import Inventory
from phonoprint.errors import BadFile, BadInput
lazy from phonoprint.confidence import (
    ConfidenceModel,
    create_default_confidence_model,
    create_default_inventory,
)
lazy from phonoprint.speaker import SpeakerModel

FORMAT = 1
_DECODE_ERRORS = (BadZipFile, EOFError, KeyError, ValueError, msgspec.DecodeError)


class _FormatHeader(msgspec.Struct):
    format: int


class _Header(_FormatHeader):
    version: str
    phone_sets: dict[str, tuple[str, ...]]
    silence: tuple[str, ...]


class _Parts(Mapping[str, Any]):
    """One component's parts, each read from the archive on access."""

    def __init__(self, archive: Mapping[str, Any], component: str, source: str) -> None:
        self._archive, self._source = archive, source
        self._keys = {
            key.removeprefix(f"{component}/").removesuffix(".text"): key
            for key in archive
            if key.startswith(f"{component}/")
        }

    def __getitem__(self, name: str) -> Any:
        key = self._keys[name]
        try:
            part = self._archive[key]
        except _DECODE_ERRORS as error:
            raise BadFile(self._source, f"the model is damaged ({error})") from None
        return part.tobytes().decode() if key.endswith(".text") else part

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Model:
    """Speaker verification, word confidence or both. Each component loads on first use."""

    def __init__(self, archive: Mapping[str, Any], source: str = "model") -> None:
        self._archive, self._source = archive, source
        header_json = archive["header"].tobytes()
        if (
            format_version := msgspec.json.decode(header_json, type=_FormatHeader).format
        ) != FORMAT:
            raise BadFile(source, f"model format {format_version} needs a newer phonoprint")
        header = msgspec.json.decode(header_json, type=_Header)
        self.version = header.version
        self.inventory = Inventory(header.phone_sets, header.silence)

    @classmethod
    def from_components(
        cls,
        inventory: Inventory,
        speaker: SpeakerModel | None = None,
        confidence: ConfidenceModel | None = None,
    ) -> Self:
        """Combine trained components. The version is a digest of their content."""
        archive: dict[str, Any] = {}
        for component, trained in (("speaker", speaker), ("confidence", confidence)):
            for name, part in (trained.to_parts() if trained else {}).items():
                if isinstance(part, str):
                    archive[f"{component}/{name}.text"] = np.frombuffer(part.encode(), np.uint8)
                else:
                    archive[f"{component}/{name}"] = np.asarray(part)
        phone_sets = dict(zip(inventory.streams, inventory.labels, strict=True))
        digest = hashlib.sha256(msgspec.json.encode([phone_sets, inventory.silence_patterns]))
        for name in sorted(archive):
            digest.update(name.encode())
            digest.update(archive[name].tobytes())
        header = _Header(FORMAT, digest.hexdigest()[:12], phone_sets, inventory.silence_patterns)
        archive["header"] = np.frombuffer(msgspec.json.encode(header), np.uint8)
        return cls(archive)

    @classmethod
    def default(cls) -> Self:
        """Return a model with the built-in word confidence rules, for use before training."""
        return cls.from_components(create_default_inventory())

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a model file. An unreadable or damaged one raises `BadFile`."""
        try:
            return cls.from_bytes(Path(path).read_bytes(), str(path))
        except OSError as error:
            raise BadFile(path, f"cannot read the model: {error.strerror}") from None

    @classmethod
    def from_bytes(cls, data: bytes, source: str = "model") -> Self:
        """Read a model file's content. `source` names it in error messages."""
        try:
            return cls(np.lib.npyio.NpzFile(BytesIO(data), allow_pickle=False), source)
        except _DECODE_ERRORS:
            raise BadFile(source, "not a phonoprint model, or a damaged one") from None

    def to_bytes(self) -> bytes:
        """Return the content of the model file."""
        buffer = BytesIO()
        np.savez(buffer, allow_pickle=False, **self._archive)
        return buffer.getvalue()

    def save(self, path: Path | str) -> None:
        """Write the file atomically, readable only by its owner: it contains voice statistics."""
        path = Path(path)
        try:
            descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(self.to_bytes())
                Path(temporary_path).replace(path)
            finally:
                Path(temporary_path).unlink(missing_ok=True)
        except OSError as error:
            raise BadFile(path, f"cannot write the model: {error.strerror}") from None

    def with_rules(self, rules: Path) -> Model:
        """Return this model, under a new version, with word confidence from a rules file."""
        return Model.from_components(
            self.inventory, self.speaker, self.confidence.with_rules(rules)
        )

    @cached_property
    def speaker(self) -> SpeakerModel | None:
        """The speaker component, if the model has one."""
        if not (parts := _Parts(self._archive, "speaker", self._source)):
            return None
        return SpeakerModel.from_parts(self.inventory, parts)

    @cached_property
    def confidence(self) -> ConfidenceModel:
        """The trained word confidence component, or else the built-in rules."""
        if parts := _Parts(self._archive, "confidence", self._source):
            return ConfidenceModel.from_parts(self.inventory, parts)
        return create_default_confidence_model(self.inventory)

    @property
    def has_confidence(self) -> bool:
        """Whether the model has a word confidence component, rather than the built-in rules."""
        return bool(_Parts(self._archive, "confidence", self._source))

    def require_speaker(self) -> SpeakerModel:
        """Return the speaker component, or raise `BadInput` if there is none."""
        if self.speaker is None:
            raise BadInput(
                f"{self._source} cannot verify speakers: train on a directory with utt2spk"
            )
        return self.speaker
