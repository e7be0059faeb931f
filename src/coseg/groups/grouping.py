"""Assign the images to groups, and link the groups: Meng, Cai & Li's matrices M1 and M2."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from statistics import fmean, median

from coseg.core import settings
from coseg.errors import CosegError

ROOT_GROUP = "."  # the group of the images that are in no subdirectory
UNDIVIDED_GROUP = "all"  # the only group of a set that is not divided
SIMPLE_GROUP = "simple"
COMPLEX_GROUP = "complex"
MIN_IMAGES_TO_SPLIT = 10  # by complexity


@dataclass(frozen=True)
class GroupAssignment:
    """The group of an image, and the groups in which its neighbours are searched."""

    group: str
    links: dict[str, settings.TransferMethod]  # the transfer method for each source group, `group` included


def get_directory_group(relative_path: str) -> str:
    """Return the group of the image at `relative_path`, which is its top-level directory."""
    return relative_path.partition("/")[0] if "/" in relative_path else ROOT_GROUP


def check_groups(
    directory_groups: Collection[str],
    image_count: int,
    options: settings.Groups,
    weighted_groups: Collection[str],
) -> None:
    """Raise a CosegError if `options` or `weighted_groups` need a group that the run will not have.

    `weighted_groups` are the keys of the setting `outlines.per_group`.
    """
    complexity_groups = (
        [SIMPLE_GROUP, COMPLEX_GROUP] if image_count >= MIN_IMAGES_TO_SPLIT else [UNDIVIDED_GROUP]
    )
    groups_by_mode = {
        "folders": sorted(directory_groups),
        "complexity": complexity_groups,
        "none": [UNDIVIDED_GROUP],
    }
    groups = groups_by_mode[options["by"]]
    # A small set is not split. Settings for the two complexity groups are then unused, but valid.
    valid_groups = sorted({*groups, SIMPLE_GROUP, COMPLEX_GROUP}) if options["by"] == "complexity" else groups
    linked_groups = [group for link in options["links"] or [] for group in (link["helper"], link["helps"])]
    for group in [*linked_groups, *weighted_groups, options["easy"]]:
        if group is not None and group not in valid_groups:
            raise CosegError(f"unknown group '{group}'; the groups are: {', '.join(valid_groups)}")
    if options["drop_noise"] and len(groups) < 2:
        raise CosegError(
            f"--drop-noise needs two groups or more, but the run has {len(groups)}: "
            "put each source's photos in a subfolder of its own"
        )


def form_groups(
    directory_by_key: Mapping[str, str], get_complexity: Callable[[str], float], options: settings.Groups
) -> dict[str, GroupAssignment]:
    """Group the images of `directory_by_key` and link the groups. Return each image key's assignment.

    `get_complexity` maps an image key to its complexity, and is called only if `options` require it.
    """
    default_method = options["between"]
    if options["by"] == "folders":
        group_by_key = dict(directory_by_key)
    elif options["by"] == "complexity" and len(directory_by_key) >= MIN_IMAGES_TO_SPLIT:
        complexities = {key: get_complexity(key) for key in directory_by_key}
        median_complexity = median(complexities.values())
        group_by_key = {
            key: SIMPLE_GROUP if complexity <= median_complexity else COMPLEX_GROUP
            for key, complexity in complexities.items()
        }
        default_method = options["within"]  # both groups contain the same object
    else:
        group_by_key = dict.fromkeys(directory_by_key, UNDIVIDED_GROUP)

    keys_by_group = invert_grouping(group_by_key)
    links = options["links"]
    if links is None and len(keys_by_group) > 1:
        easy_group = options["easy"] or _find_simplest_group(keys_by_group, get_complexity)
        links = [{"helper": easy_group, "helps": group} for group in keys_by_group if group != easy_group]
    assignments = {group: GroupAssignment(group, {group: options["within"]}) for group in keys_by_group}
    for link in links or []:
        source_group, target_group = link["helper"], link["helps"]
        if source_group in keys_by_group and target_group in keys_by_group:
            method = options["within"] if source_group == target_group else default_method
            assignments[target_group].links[source_group] = link.get("by", method)
    return {key: assignments[group] for key, group in group_by_key.items()}


def invert_grouping(group_by_key: Mapping[str, str]) -> dict[str, list[str]]:
    """List the image keys of each group, in the order of `group_by_key`."""
    keys_by_group: dict[str, list[str]] = {}
    for key, group in group_by_key.items():
        keys_by_group.setdefault(group, []).append(key)
    return keys_by_group


def _find_simplest_group(
    keys_by_group: Mapping[str, list[str]], get_complexity: Callable[[str], float]
) -> str:
    """Return the group of least mean complexity. Those under half the median size are unrepresentative."""
    min_size = median(map(len, keys_by_group.values())) / 2
    candidates = [group for group in sorted(keys_by_group) if len(keys_by_group[group]) >= min_size]
    return min(candidates, key=lambda group: fmean(map(get_complexity, keys_by_group[group])))
