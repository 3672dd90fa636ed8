"""Config files: reading, checking and writing. docs/tuning.md describes the format."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from ascend_attn.devices import Target
from ascend_attn.tuning.config import TUNABLES, Config, ShapeClass

VERSION = 1
SOURCES = ("measured", "modelled", "manual")
_KEYS = (
    "device",
    *ShapeClass._fields,
    "block_m",
    "block_n",
    "bypass",
    "descriptors",
    "options",
    "source",
    "note",
)
# Parts yet to come pass. "Ascend910B" does not: it is a series, and would match no device.
_DEVICE = re.compile(r"ascend|cuda|cpu|sm_\d+|Ascend\d{3}(?![A-Z]$)[\w-]+")


class ConfigError(ValueError):
    """A config file cannot be used."""


@dataclass(frozen=True)
class Entry:
    """A config and the calls that it serves. A selector that is left out matches anything."""

    device: str
    selectors: Mapping[str, tuple[Any, ...]] = field(hash=False)
    config: Config
    source: str = "manual"
    note: str = ""

    def covers(self, shape: ShapeClass) -> bool:
        return all(getattr(shape, key) in values for key, values in self.selectors.items())

    def matches(self, target: Target, shape: ShapeClass) -> bool:
        return self.device.lower() in (target.name.lower(), target.family) and self.covers(shape)

    def to_json(self) -> dict[str, Any]:
        config = self.config
        selectors = {k: v[0] if len(v) == 1 else list(v) for k, v in self.selectors.items()}
        optional = {
            "block_n": config.block_n,
            "bypass": config.bypass,
            "descriptors": config.descriptors,
            "options": dict(config.options),
            "source": self.source,
            "note": self.note,
        }
        required = {"device": self.device, **selectors, "block_m": config.block_m}
        return required | {key: value for key, value in optional.items() if value}


def _parse_entry(raw: Any, where: str) -> Entry:
    if not isinstance(raw, dict):
        raise ConfigError(f"{where} must be an object, got {raw!r}")

    def get(key: str, valid: Callable[[Any], bool], accepted: str, default: Any = None) -> Any:
        if key not in raw and default is None:
            raise ConfigError(f'{where} lacks the key "{key}" ({accepted})')
        value = raw.get(key, default)
        if not valid(value):
            raise ConfigError(f'{where}: "{key}" is {json.dumps(value)}; accepted: {accepted}')
        return value

    def among(values: tuple[Any, ...]) -> tuple[Callable[[Any], bool], str]:
        listed = ", ".join(map(json.dumps, values))
        return lambda x: type(x) is type(values[0]) and x in values, listed

    def selector(key: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
        valid, accepted = among(values)
        value = get(
            key,
            lambda x: bool(x) and all(map(valid, x)) if isinstance(x, list) else valid(x),
            f"{accepted}, or a list of them",
        )
        return tuple(value) if isinstance(value, list) else (value,)

    for key in raw.keys() - set(_KEYS):
        raise ConfigError(f'{where} has the unknown key "{key}"; accepted: {", ".join(_KEYS)}')
    device = get(
        "device",
        lambda x: isinstance(x, str) and _DEVICE.fullmatch(x) is not None,
        '"ascend", "cuda", "cpu", or a part such as "Ascend910B3" or "sm_90"',
    )
    tunable = TUNABLES[get("op", *among(tuple(TUNABLES)))]
    selectors = {key: selector(key, values) for key, values in tunable.axes.items() if key in raw}
    options = get(
        "options",
        lambda x: isinstance(x, dict) and all(isinstance(v, int | str) for v in x.values()),
        "an object of integers, booleans and strings",
        {},
    )
    for name in options:
        if not name.islower() or name in ("grid", "warmup", "stream"):
            raise ConfigError(
                f'{where}: "options" has "{name}", which is no option of the compiler'
            )
    config = Config(
        get("block_m", *among(tunable.block_m)),
        get(
            "block_n", *among(tunable.block_n), None if tunable.block_n[1:] else tunable.block_n[0]
        ),
        get("bypass", *among((True, False)), False),
        get("descriptors", *among((True, False)), False),
        tuple(options.items()),
    )
    note = get("note", lambda x: isinstance(x, str), "a string", "")
    return Entry(device, selectors, config, get("source", *among(SOURCES), "manual"), note)


def read(path: Path) -> list[Entry]:
    """The entries of a file, in order. Any of JSON's encodings and line endings will do."""

    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        for key in keys:
            if keys.count(key) > 1:
                raise ConfigError(f'{path}: the key "{key}" appears twice in one object')
        return dict(pairs)

    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=no_repeats)
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 40, 0) : error.pos + 20].strip()
        raise ConfigError(f"{path} is not valid JSON: {error}, near {near!r}") from None
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version != VERSION:
        raise ConfigError(
            f'{path}: "version" is {json.dumps(version)}; this release reads {VERSION}'
        )
    for key in document.keys() - {"version", "entries"}:
        raise ConfigError(f'{path} has the unknown key "{key}"; accepted: version, entries')
    if not isinstance(document.get("entries"), list):
        raise ConfigError(f'{path}: "entries" must be a list')
    return [
        _parse_entry(raw, f"{path}: entry {number}")
        for number, raw in enumerate(document["entries"], start=1)
    ]


def write(path: Path, entries: Iterable[Entry]) -> None:
    """Replace a file in one step, so that a reader sees the old entries or the new."""
    lines = ",\n".join(
        f"    {json.dumps(entry.to_json(), ensure_ascii=False)}" for entry in entries
    )
    text = f'{{\n  "version": {VERSION},\n  "entries": [\n{lines}\n  ]\n}}\n'
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=path.name, suffix=".tmp")
    try:
        with os.fdopen(handle, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(temporary, path.stat().st_mode if path.exists() else 0o644)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raise now what `save` would raise after a long search."""
    if path.exists():
        read(path)
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.resolve().parent).close()


def save(path: Path, entry: Entry) -> None:
    """Put `entry` first, in place of any for the same calls. Safe beside other writers."""
    path = path.resolve()  # Write through a link, and lock one name however it is reached.
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        old = read(path) if path.exists() else []
        kept = [e for e in old if (e.device, e.selectors) != (entry.device, entry.selectors)]
        write(path, [entry, *kept])
