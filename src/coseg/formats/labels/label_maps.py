"""Read the tables that map mask values to class names: CVAT's labelmap.txt and Roboflow's _classes.csv."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from coseg.core.structures import BACKGROUND
from coseg.errors import CosegError
from coseg.formats.labels.class_names import (
    BACKGROUND_NAME,
    IGNORE_NAME,
    clean_name,
    get_reserved_label,
    list_search_directories,
)
from coseg.formats.labels.mask_decoding import WHITE, MaskSummary, pack_colour, snap_colour, unpack_colour
from coseg.formats.labels.parsing import read_text, wrap_file_errors

_LABELMAP_ROW = re.compile(r"^(?!#)(.+?):\s*(?:(\d+),\s*(\d+),\s*(\d+))?\s*(?::[^:]*){1,2}$")
_VOC_VOID_COLOUR = pack_colour(224, 224, 192)
_DEFAULT_NAMES = {BACKGROUND: BACKGROUND_NAME, WHITE: IGNORE_NAME, _VOC_VOID_COLOUR: IGNORE_NAME}


@dataclass(frozen=True)
class ClassTable:
    """The class names in `file`, by pixel value and, if it defines colours, by colour code."""

    file: Path
    names_by_value: dict[int, str]
    names_by_colour: dict[int, list[str]]  # several classes may share a colour

    @property
    def classes(self) -> dict[int, str]:
        """The distinct non-reserved names, by id from 1."""
        names = (name for _, name in sorted(self.names_by_value.items()) if get_reserved_label(name) is None)
        return dict(enumerate(dict.fromkeys(names), 1))

    def resolve_names(self, mask_file: Path, summary: MaskSummary) -> dict[int, str]:
        """Return the name of each code in `summary`: by colour if all colours are listed, else by value."""
        colours = {code: summary.palette.get(code, code) for code in summary.codes}
        if not summary.is_exact:
            listed_colours = list(self.names_by_colour)
            colours = {code: snap_colour(colour, listed_colours) for code, colour in colours.items()}
        names_by_colour = {colour: [name] for colour, name in _DEFAULT_NAMES.items()} | self.names_by_colour
        if self.names_by_colour and names_by_colour.keys() >= set(colours.values()):
            for colour in colours.values():
                if len(names := names_by_colour[colour]) > 1:
                    raise CosegError(
                        f"{self.file} gives {names[0]!r} and {names[1]!r} the same colour, so {mask_file} "
                        "could mean either; give each label its own colour and export again."
                    )
            return {code: names_by_colour[colour][0] for code, colour in colours.items()}
        names_by_value = _DEFAULT_NAMES | self.names_by_value
        for code in summary.codes:
            if code not in names_by_value and not (self.names_by_colour and colours[code] in names_by_colour):
                is_rgb = code > WHITE and self.names_by_colour
                value = ",".join(map(str, unpack_colour(code))) if is_rgb else code
                raise CosegError(f"{mask_file}: the value {value} is not listed in {self.file}.")
        return {code: names_by_value.get(code) or names_by_colour[colours[code]][0] for code in summary.codes}


def find_class_table(label_file: Path, label_directory: Path) -> ClassTable | None:
    """Read the class table nearest to `label_file`, up to the parent of `label_directory`."""
    for directory in list_search_directories(label_file, label_directory, parent_levels=1):
        if (file := directory / "labelmap.txt").is_file() and (table := _read_labelmap(file)).names_by_value:
            return table
        if (file := directory / "_classes.csv").is_file():
            return _read_classes_csv(file)
    return None


def _read_labelmap(file: Path) -> ClassTable:
    table = ClassTable(file, {}, {})
    for value, row in enumerate(filter(None, map(_LABELMAP_ROW.match, read_text(file).splitlines()))):
        table.names_by_value[value] = name = clean_name(row[1])
        rgb = map(int, row.groups()[1:]) if row[2] else _compute_voc_colour(value)
        table.names_by_colour.setdefault(pack_colour(*rgb), []).append(name)
    return table


def _compute_voc_colour(value: int) -> list[int]:
    """Return the VOC colour map's RGB for `value`, whose bits are interleaved over the channels' top bits."""
    return [sum((value >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3)]


def _read_classes_csv(file: Path) -> ClassTable:
    with wrap_file_errors(file):
        rows = [row for row in csv.reader(read_text(file).splitlines(), skipinitialspace=True) if row[1:]]
    names = {int(row[0]): clean_name(row[1]) for row in rows if row[0].strip().isdecimal()}
    if not names:
        raise CosegError(f"{file}: expected rows of a pixel value and a class, such as '1, cat'.")
    return ClassTable(file, names | {BACKGROUND: BACKGROUND_NAME}, {})
