"""Typed access to config.json, with errors that name the file and the key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self, TypeVar

import msgspec
from msgspec import Meta

from appliance.errors import ConfigError

_T = TypeVar("_T")
_Count = Annotated[int, Meta(ge=1, le=1 << 24)]
_Size = Annotated[int, Meta(ge=0, le=1 << 24)]
_Number = Annotated[float, Meta(gt=0, le=1e30)]


@dataclass(frozen=True)
class Settings:
    """One JSON object. A null counts as absent, and also hides a default from `over`."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""  # the object's path within the file, for error messages

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON ({error}); fetch it again") from error
        if not isinstance(values, dict):
            raise ConfigError(f"{path} does not hold a JSON object; fetch it again")
        return cls(path, values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def over(self, defaults: Mapping[str, Any]) -> Self:
        return replace(self, values={**defaults, **self.values})

    def section(self, key: str) -> Self:
        return replace(
            self, values=self.get(key, dict[str, Any], {}), prefix=f"{self.prefix}{key}."
        )

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        return self._convert(key, kind, default)  # type: ignore[no-any-return]

    def count(
        self, key: str, default: int | None = None, *, multiple_of: int = 1, most: int = 0
    ) -> int:
        value = int(self._convert(key, _Count, default))
        if value % multiple_of:
            self.refuse(key, f"it must be a multiple of {multiple_of}", value)
        if most and value > most:
            self.refuse(key, f"it must be at most {most}", value)
        return value

    def size(self, key: str) -> int:
        """Returns a count for which 0, or no value, means that the model lacks the feature."""
        return int(self._convert(key, _Size, 0))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._convert(key, _Number, default))

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, bool, default)

    def require(self, key: str, *allowed: object) -> None:
        """Refuses any value of an optional key but the given ones."""
        if key in self and self.values[key] not in allowed:
            choices = " or ".join(json.dumps(value) for value in allowed)
            self.refuse(key, f"it must be {choices or 'absent'}")

    def refuse(self, key: str, reason: str, value: object = None) -> NoReturn:
        shown = json.dumps(self.values.get(key) if value is None else value)
        shown = shown if len(shown) <= 80 else shown[:77] + "..."
        raise ConfigError(f"{self.path}: {self.prefix}{key} = {shown} is not supported: {reason}")

    def _convert(self, key: str, kind: Any, default: object) -> Any:
        if key not in self:
            if default is None:
                raise ConfigError(f"{self.path}: {self.prefix}{key} is missing")
            return default
        try:
            return msgspec.convert(self.values[key], kind)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{self.path}: {self.prefix}{key} is invalid: {error}") from error
