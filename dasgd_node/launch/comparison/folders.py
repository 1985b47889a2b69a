"""A comparison's folder. Runs with the same settings are found again, and no others are used."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from dasgd_node.errors import StorageError
from dasgd_node.launch.comparison.cases import Variant
from dasgd_node.launch.comparison.listing import LISTING, Listing
from dasgd_node.launch.comparison.results import TABLE
from dasgd_node.node.folder import CHECKPOINT, METRICS, SUMMARY, replace_json, storing
from dasgd_node.topology.agreement import differences

SETTINGS = "settings.json"
_STORED = TypeAdapter(dict[str, str])


@contextmanager
def holding(out: Path) -> Iterator[None]:
    """Keep other processes out of a folder that is new or a comparison's."""
    with ExitStack() as stack:
        with storing(out):
            if (out / LISTING).exists():
                Listing.read(out)
            elif other := [*out.glob(TABLE), *out.glob(METRICS), *out.glob(f"*/{METRICS}")]:
                raise StorageError(f"{other[0]} is of no comparison here; choose another --out")
            out.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(out / ".lock", timeout=0))
            except Timeout:
                raise StorageError(f"{out} is in use by a command that is still running") from None
        yield


def place(variants: Sequence[Variant], out: Path, over_grpc: bool) -> list[Path]:
    """Each case's folder, whose settings.json holds its settings. A refusal changes nothing."""
    # Seconds that were measured in the two ways do not compare.
    manner = {"--launch": json.dumps(over_grpc)}
    with storing(out, "read"):
        taken = {folder: _stored(folder) for folder in sorted(out.iterdir()) if _has_runs(folder)}
    folders, new = [], {}
    for variant in variants:
        wanted, chosen = variant.identity() | manner, variant.identity(defaults=False) | manner
        folder = next((f for f, had in taken.items() if had == _seen(wanted, chosen, had)), None)
        if folder is None:
            if (folder := out / folder_name(variant)) in taken:
                had = taken[folder]
                changed = differences("its runs", had, "this call", _seen(wanted, chosen, had))
                raise StorageError(
                    f"case '{variant.label}': {folder} holds runs with other settings "
                    f"({changed if had else f'its {SETTINGS} is missing or damaged'}). "
                    "They were left as they are; choose another --out, or move that folder away"
                )
            taken[folder] = new[folder] = wanted
        folders.append(folder)
    for folder, settings in new.items():
        with storing(folder):
            folder.mkdir(exist_ok=True)
        replace_json(folder / SETTINGS, settings)
    return folders


def folder_name(variant: Variant) -> str:
    """Readable where it can be. The digest tells apart what the safe letters cannot."""
    words = " ".join(
        f"{key.split('.')[-1]} {value}".removeprefix("name ")
        for key, value in sorted(variant.settings.items(), key=lambda pair: ".name" not in pair[0])
    )
    slug = "-".join(re.findall(r"[a-z0-9]+(?:\.\d+)?", words.lower()))[:50].strip("-.")
    digest = hashlib.sha256(json.dumps(variant.settings, sort_keys=True).encode()).hexdigest()
    return f"{slug or 'case'}-{digest[:8]}"


def finished_runs(out: Path) -> set[Path]:
    return {summary.parent for summary in out.glob(f"*/seed-*/{SUMMARY}")}


def _has_runs(folder: Path) -> bool:
    """A start that failed, on a mistyped path for example, has left nothing worth keeping."""
    return any(any(folder.glob(f"seed-*/*/{name}")) for name in (CHECKPOINT, SUMMARY))


def _stored(folder: Path) -> dict[str, str]:
    try:
        stored = _STORED.validate_json((folder / SETTINGS).read_bytes())
    except (FileNotFoundError, ValidationError):
        return {}
    # Release 0.3.0 stored `privacy: trusted`, which bears on no result.
    return {key: value for key, value in stored.items() if key != "privacy"}


def _seen(wanted: dict[str, str], chosen: dict[str, str], had: dict[str, str]) -> dict[str, str]:
    """A key that a later release adds does not disown the runs, while it has its default."""
    return {key: value for key, value in wanted.items() if key in had or key in chosen}
