"""Rename, merge and drop classes, for `coseg classes` and for the review."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

from coseg.core.classes import ClassEdits
from coseg.core.structures import ClassNames
from coseg.errors import CosegError
from coseg.formats.labels.class_names import clean_name, get_reserved_label

MAX_NAME_LENGTH = 200

ClassReference = int | str  # an id; or text with a name, an id, `name:NAME` or `id:ID`


@dataclass(frozen=True)
class ClassCommand:
    renames: Sequence[tuple[ClassReference, str]] = ()
    merges: Sequence[Sequence[ClassReference]] = ()
    drops: Sequence[ClassReference] = ()

    def to_json(self) -> dict[str, object]:
        return {"renames": self.renames, "merges": self.merges, "drops": self.drops}


def edit_classes(edits: ClassEdits, names: ClassNames, command: ClassCommand) -> ClassEdits:
    """Return `edits` with `command` applied. Its references are resolved in `names`, before any change."""
    edited = deepcopy(edits)
    for members in command.merges:
        class_ids = [find_class_id(names, member) for member in members]
        if len(set(class_ids)) < 2:
            raise CosegError(
                f"--merge takes two or more classes, as in 2,3, not '{','.join(map(str, members))}'"
            )
        target, *others = dict.fromkeys(map(edited.resolve_id, class_ids))
        edited.merged |= dict.fromkeys(filter(None, others), target)
    dropped = (edited.resolve_id(find_class_id(names, reference)) for reference in command.drops)
    edited.dropped = sorted({*edited.dropped, *dropped} - {0})
    for reference, name in command.renames:
        class_id = find_class_id(names, reference)
        edited.names[edited.resolve_id(class_id) or class_id] = validate_class_name(name)
    remaining = {
        class_id: edited.names.get(class_id, name)
        for class_id, name in names.items()
        if edited.resolve_id(class_id) == class_id
    }
    if not remaining:
        raise CosegError("that would leave no class")
    for class_id, name in remaining.items():
        if duplicates := [other for other in remaining if other > class_id and remaining[other] == name]:
            raise CosegError(
                f"two classes would be called '{name}'; to join them, --merge {class_id},{duplicates[0]}"
            )
    return edited


def validate_class_name(text: str) -> str:
    if not (name := clean_name(text)) or get_reserved_label(name) is not None:
        raise CosegError(f"'{text}' cannot name a class; drop a class to make it background")
    if len(name) > MAX_NAME_LENGTH:
        raise CosegError(f"a class's name can have at most {MAX_NAME_LENGTH} characters, not {len(name)}")
    return name


def find_class_id(names: ClassNames, reference: ClassReference) -> int:
    """Return the id that `reference` means. Text that is one class's id and another's name is an error."""
    if isinstance(reference, str):
        text = clean_name(reference)
        by_id = [class_id for class_id in names if text in (str(class_id), f"id:{class_id}")]
        by_name = [class_id for class_id, name in names.items() if text in (name, f"name:{name}")]
        if by_id and by_name and by_id != by_name:
            raise CosegError(
                f"'{text}' is the id of the class '{names[by_id[0]]}' and the name of class {by_name[0]}; "
                f"write id:{by_id[0]} or name:{text}"
            )
        matches = by_id or by_name
    else:
        matches = [class_id for class_id in names if class_id == reference]
    if not matches:
        listing = ", ".join(f"{class_id} ({name})" for class_id, name in names.items())
        raise CosegError(f"there is no class '{reference}'; the classes are {listing}")
    return matches[0]
