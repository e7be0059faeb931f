"""The classes of an output directory: its registry, the user's edits, and the mapping that results.

Every run assigns its foregrounds the *class indices* 1..K anew. Users see the *class id*, which is stable
across runs.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coseg.core.structures import BACKGROUND, UNKNOWN

ReferenceMasks = dict[str, str]  # by image key: a coarse mask of one class, as packed bits in Base64


def make_automatic_name(class_id: int) -> str:
    return f"foreground {class_id}"


def is_automatic_name(name: str) -> bool:
    """Return whether coseg generated `name`, for a discovered class or one that the labels do not name."""
    return re.fullmatch(r"foreground( \d+)?|class_\d+|colour_[0-9a-f]{6}", name) is not None


def parse_id_keys[Value](content: Mapping[str, Value]) -> dict[int, Value]:
    return {int(class_id): value for class_id, value in content.items()}


def format_id_keys[Value](values: Mapping[int, Value]) -> dict[str, Value]:
    return {str(class_id): value for class_id, value in values.items()}


@dataclass(frozen=True)
class ClassRecord:
    """An entry of the registry: a class that some run in the output directory has had."""

    id: int
    name: str  # from the labels or automatic; the user's renames are in `ClassEdits`
    aliases: list[str] = field(default_factory=list)  # every name that an export may hold
    reference_masks: ReferenceMasks = field(default_factory=dict)
    is_discovered: bool = False  # whether `k: auto` found it in the last run
    # Set when the id is first used. It distinguishes classes that have the same id in two directories.
    fingerprint: str = ""

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> ClassRecord:
        return cls(
            content["id"],
            content["name"],
            content["aliases"],
            content["landmarks"],
            content["counted"],
            content.get("fingerprint", ""),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "aliases": self.aliases,
            "landmarks": self.reference_masks,
            "counted": self.is_discovered,
            "fingerprint": self.fingerprint,
        }


@dataclass(frozen=True)
class RunClass:
    """The class behind one of this run's class indices."""

    id: int | None  # None for a class that is not in the registry yet
    name: str | None = None  # in the user's labels
    reference_masks: ReferenceMasks = field(default_factory=dict)


@dataclass
class ClassEdits:
    """The user's edits of whole classes, by class id."""

    names: dict[int, str] = field(default_factory=dict)
    merged: dict[int, int] = field(default_factory=dict)  # source id to target id
    dropped: list[int] = field(default_factory=list)
    added: list[int] = field(default_factory=list)  # published even while no image shows them

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> ClassEdits:
        names, merged = parse_id_keys(content["names"]), parse_id_keys(content["merged"])
        return cls(names, merged, list(content["dropped"]), list(content["added"]))

    def to_json(self) -> dict[str, Any]:
        names, merged = format_id_keys(self.names), format_id_keys(self.merged)
        return {"names": names, "merged": merged, "dropped": self.dropped, "added": self.added}

    def resolve_id(self, class_id: int) -> int:
        """Return the id under which `class_id` is published after merges, or BACKGROUND if it was dropped."""
        for _ in self.merged:  # bounded, since a file that was edited by hand may hold a cycle
            class_id = self.merged.get(class_id, class_id)
        return BACKGROUND if class_id in self.dropped else class_id

    def build_lookup_table(self) -> list[int]:
        """Return the published id for each of the 256 values in a map of class ids."""
        return [*map(self.resolve_id, range(UNKNOWN)), UNKNOWN]


@dataclass(frozen=True)
class ClassMapping:
    """Maps a run's class indices to the ids and names that it publishes."""

    class_ids: list[int]  # of class indices 1..K; BACKGROUND for a dropped class
    names: dict[int, str]  # by id
    ids_by_label_name: dict[str, int]  # the id of each class name in the user's labels, in their order
    fingerprints: dict[int, str] = field(default_factory=dict)  # by id; see `ClassRecord.fingerprint`
    # The published id of each merged class, and BACKGROUND for each dropped one.
    redirects: dict[int, int] = field(default_factory=dict)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> ClassMapping:
        fingerprints = parse_id_keys(content.get("fingerprints", {}))
        redirects = parse_id_keys(content.get("redirects", {}))
        return cls(content["ids"], parse_id_keys(content["names"]), content["given"], fingerprints, redirects)

    def to_json(self) -> dict[str, Any]:
        names, fingerprints = format_id_keys(self.names), format_id_keys(self.fingerprints)
        return {
            "ids": self.class_ids,
            "names": names,
            "given": self.ids_by_label_name,
            "fingerprints": fingerprints,
            "redirects": format_id_keys(self.redirects),
        }

    def build_lookup_table(self) -> list[int]:
        """Return the published id for each of the 256 values in a map of class indices."""
        return [BACKGROUND, *self.class_ids, *[BACKGROUND] * (UNKNOWN - 1 - len(self.class_ids)), UNKNOWN]
