"""Seeds and file names, derived from names and settings independently of the order of the tasks."""

import hashlib
import json
import re
import secrets
from collections.abc import Hashable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

from bayesirt.aliases import Seed
from bayesirt.storage.saving import write_file_atomically
from bayesirt.storage.schema import encode_value


def get_root_entropy(seed: Seed, output_directory: Path | None = None) -> int:
    """Return the entropy for all seeds of a run. Without a `seed`, it persists in `output_directory`."""
    if seed is not None:
        return int(np.random.default_rng(seed).integers(2**63))
    if output_directory is None:
        return secrets.randbits(63)
    path = output_directory / "bayesirt-seed.txt"
    with suppress(FileNotFoundError, ValueError):
        return int(path.read_text())
    write_file_atomically(path, b"%d\n" % (entropy := secrets.randbits(63)))
    return entropy


def derive_seed(entropy: int, name: Hashable) -> int:
    return int(compute_digest([entropy, _format_name(name)]), 16)


def build_cache_path(output_directory: Path, name: Hashable, settings: object, suffix: str) -> Path:
    """Return a path with `name` as a readable prefix, and a digest that makes it unique."""
    slug = re.sub(r"[^A-Za-z0-9]+", "_", str(name)).strip("_")[:40] or "fit"
    return (
        output_directory
        / f"{slug}-{compute_digest([version('bayesirt'), _format_name(name), settings])[:24]}{suffix}"
    )


def _format_name(name: Hashable) -> str:
    if isinstance(name, tuple):
        return repr(tuple(map(_format_name, name)))
    return repr(name.item() if isinstance(name, np.generic) else name)


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(encode_value(value)).encode()).hexdigest()
