"""Assign images to the training or the validation split.

Near-duplicates form a cluster, which stays in one split. A cluster keeps its previous split, or else gets
one from a hash of its content, independently of other images. Then as few clusters as possible move, to put
every class in both splits and to approach the requested validation fraction.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from coseg.core.text import format_truncated_list
from coseg.formats.datasets.catalog import SPLITS, TRAIN, VAL, DatasetImage
from coseg.formats.datasets.near_duplicates import THUMBNAIL_SHAPE, compute_thumbnail, find_near_duplicates
from coseg.formats.datasets.writing import ExportContext

OTHER_SPLIT = {TRAIN: VAL, VAL: TRAIN}
SIZE_TOLERANCE = 1 / 3  # relative to the smaller split

Link = tuple[float, str, str]  # the difference between two near-duplicates, and their keys


@dataclass(eq=False)
class Cluster:
    keys: list[str]
    class_ids: set[int]
    hash_value: float  # 0..1
    split: str
    has_previous_split: bool


def assign_splits(
    digests: Mapping[str, str],
    class_ids: Mapping[str, set[int]],
    links: Sequence[Link],
    val_fraction: float,
    previous_splits: Mapping[str, str],
) -> dict[str, str]:
    """Return the split of each image in `digests`. All mappings are by image key."""
    clusters = []
    max_size = math.ceil(max(val_fraction, 1 - val_fraction) * len(digests))
    for keys in _cluster_images(digests, links, max_size):
        digest = hashlib.sha256(min(digests[key] for key in keys).encode()).digest()
        hash_value = int.from_bytes(digest[:6]) / 2**48
        previous = {previous_splits[key] for key in keys if key in previous_splits}
        # An image that a model was trained on cannot validate it.
        split = TRAIN if TRAIN in previous else VAL if previous or hash_value < val_fraction else TRAIN
        cluster_class_ids = set().union(*(class_ids[key] for key in keys))
        clusters.append(Cluster(keys, cluster_class_ids, hash_value, split, bool(previous)))
    balancer = _Balancer(sorted(clusters, key=lambda cluster: cluster.hash_value))
    balancer.stratify_classes()
    balancer.approach_fraction(val_fraction)
    return {key: cluster.split for cluster in clusters for key in cluster.keys}


def _cluster_images(digests: Mapping[str, str], links: Iterable[Link], max_size: int) -> list[list[str]]:
    """A chain of more than `max_size` images, such as a video's frames, is cut at its weakest links."""
    components = DisjointSet(digests)
    keys_by_digest: dict[str, str] = {}
    for key, digest in digests.items():
        components.merge(key, keys_by_digest.setdefault(digest, key))
    for _, first, second in sorted(links):
        if components.subset_size(first) + components.subset_size(second) <= max_size:
            components.merge(first, second)
    return [sorted(keys) for keys in components.subsets()]


class _Balancer:
    def __init__(self, clusters: list[Cluster]) -> None:
        self.clusters = clusters
        self.clusters_by_class: dict[int, list[Cluster]] = defaultdict(list)
        self.cluster_counts: Counter[tuple[str, int]] = Counter()  # by split and class id
        self.image_counts: Counter[str] = Counter()
        for cluster in clusters:
            self._update_counts(cluster, 1)
            for class_id in cluster.class_ids:
                self.clusters_by_class[class_id].append(cluster)

    def _update_counts(self, cluster: Cluster, sign: int) -> None:
        self.image_counts[cluster.split] += sign * len(cluster.keys)
        self.cluster_counts.update({(cluster.split, class_id): sign for class_id in cluster.class_ids})

    def _move_cluster(self, cluster: Cluster) -> None:
        self._update_counts(cluster, -1)
        cluster.split = OTHER_SPLIT[cluster.split]
        self._update_counts(cluster, 1)

    def _count_lost_classes(self, cluster: Cluster) -> int:
        """Count the classes that its split would lose if `cluster` moved."""
        return sum(self.cluster_counts[cluster.split, class_id] == 1 for class_id in cluster.class_ids)

    def stratify_classes(self) -> None:
        """Put each class in both splits. One that is in a single cluster goes to training."""
        by_class = self.clusters_by_class
        for class_id in sorted(by_class, key=lambda class_id: (len(by_class[class_id]), class_id)):
            for split in SPLITS:
                if not self.cluster_counts[split, class_id]:
                    self._move_class(class_id, split)
        for class_id, clusters in sorted(by_class.items()):
            if not self.cluster_counts[TRAIN, class_id]:
                self._move_cluster(min(clusters, key=self._count_lost_classes))

    def _move_class(
        self, class_id: int, split: str, depth: int = 3, pinned: tuple[Cluster, ...] = ()
    ) -> list[Cluster]:
        """Move a cluster of `class_id` to `split`, and others back for lost classes. Return the moves."""
        if len(self.clusters_by_class[class_id]) == 1 and split == VAL:
            return []
        free = [cluster for cluster in self.clusters_by_class[class_id] if cluster not in pinned]
        free.sort(
            key=lambda cluster: (
                cluster.has_previous_split,
                self._count_lost_classes(cluster),
                len(cluster.keys),
            )
        )
        lossless = [cluster for cluster in free[depth:] if not self._count_lost_classes(cluster)]
        for cluster in free[:depth] + lossless[:1]:
            self._move_cluster(cluster)
            moves = [cluster]
            for lost_id in sorted(cluster.class_ids):
                is_train_only = split == TRAIN and len(self.clusters_by_class[lost_id]) == 1
                if self.cluster_counts[OTHER_SPLIT[split], lost_id] or is_train_only:
                    continue
                further_moves = depth and self._move_class(
                    lost_id, OTHER_SPLIT[split], depth - 1, (*pinned, *moves)
                )
                if not further_moves:
                    break
                moves += further_moves
            else:
                return moves
            for moved in moves:
                self._move_cluster(moved)
        return []

    def approach_fraction(self, val_fraction: float) -> None:
        """While the sizes are out of tolerance, move new clusters whose hash is near `val_fraction`."""
        target_count = val_fraction * self.image_counts.total()
        tolerance = SIZE_TOLERANCE * min(target_count, self.image_counts.total() - target_count)
        for cluster in sorted(self.clusters, key=lambda cluster: abs(cluster.hash_value - val_fraction)):
            surplus = self.image_counts[VAL] - target_count
            new_surplus = surplus + (len(cluster.keys) if cluster.split == TRAIN else -len(cluster.keys))
            is_closer = abs(surplus) > tolerance and abs(new_surplus) < abs(surplus)
            is_useful = is_closer or not self.image_counts[OTHER_SPLIT[cluster.split]]
            is_last = self.image_counts[cluster.split] == len(cluster.keys)
            if is_useful and not (cluster.has_previous_split or is_last or self._count_lost_classes(cluster)):
                self._move_cluster(cluster)
        if not self.image_counts[TRAIN]:
            self._move_cluster(self.clusters[-1])


def update_splits(context: ExportContext, val_fraction: float, new_digests: Sequence[set[str]]) -> list[str]:
    """Fill `context.splits`, and return warnings. `new_digests` has the images that each run adds."""
    catalog, images = context.directory.catalog, context.images
    if catalog.val_fraction != val_fraction:
        catalog.val_fraction, catalog.splits = val_fraction, {}
    previous = {
        image.key: catalog.splits[alias]
        for image in images
        for alias in reversed(_get_aliases(image))
        if alias in catalog.splits
    }
    class_ids = {image.key: image.class_ids for image in images}
    links: list[Link] = []
    splits = dict.fromkeys(class_ids, TRAIN)
    if val_fraction:
        links, splits = _find_links(context), dict(previous)
        # Run by run, so that one command for several runs equals a command for each.
        for index in range(len(new_digests)):
            later = set().union(*new_digests[index + 1 :])
            digests = {image.key: image.record.digest for image in images if image.record.digest not in later}
            present_links = [link for link in links if link[1] in digests and link[2] in digests]
            if digests:
                splits |= assign_splits(digests, class_ids, present_links, val_fraction, splits)
    context.splits.update(splits)
    catalog.splits |= {alias: splits[image.key] for image in images for alias in _get_aliases(image)}
    return _build_warnings(context, links, previous)


def _get_aliases(image: DatasetImage) -> list[str]:
    """Return the keys of `image` in `Catalog.splits`, so that its split survives renaming or retouching."""
    return [image.record.digest, image.key, f"{image.run.id}:{image.record.path}"]


def _find_links(context: ExportContext) -> list[Link]:
    images = context.images

    def load_thumbnail(image: DatasetImage) -> np.ndarray:
        boxes_xyxy = [instance.box_xyxy for instance in image.record.load_instances()]
        shape = max(image.record.height, 1), max(image.record.width, 1)
        return compute_thumbnail(context.get_image_path(image), boxes_xyxy, shape)

    with TemporaryFile() as file:
        thumbnails = np.memmap(file, np.uint8, "w+", shape=(len(images), *THUMBNAIL_SHAPE))
        for index, (_, thumbnail) in enumerate(
            context.map_images("Finding duplicates", load_thumbnail, images)
        ):
            thumbnails[index] = thumbnail
        pairs = find_near_duplicates(thumbnails, context.workers.thread_count)
    return [(difference, images[first].key, images[second].key) for difference, first, second in pairs]


def _build_warnings(context: ExportContext, links: Sequence[Link], previous: Mapping[str, str]) -> list[str]:
    images, splits, class_names = context.images, context.splits, context.class_names
    paths = {image.key: image.record.path for image in images}
    validated = set().union(*(image.class_ids for image in images if splits[image.key] == VAL))
    present = set().union(*(image.class_ids for image in images))
    warnings = []
    if VAL not in splits.values():
        warnings.append("No photo is set aside for validation, so a trainer's scores will be too high.")
    elif unvalidated := [class_names[class_id] for class_id in sorted(present - validated)]:
        warnings.append(
            f"Too few distinct photos to validate these classes too: {format_truncated_list(unvalidated)}."
        )
    if absent := [name for class_id, name in class_names.items() if class_id not in present]:
        warnings.append(f"No photo of the data set holds these classes: {format_truncated_list(absent)}.")
    if leaked := sorted(
        {paths[key] for _, *pair in links if splits[pair[0]] != splits[pair[1]] for key in pair}
    ):
        warnings.append(
            f"So many photos are near-duplicates that both splits have some: {format_truncated_list(leaked)}."
        )
    if moved := [paths[key] for key, split in previous.items() if splits[key] != split]:
        warnings.append(
            f"Changed split, to join a near-duplicate or to spread a class: {format_truncated_list(moved)}."
        )
    return warnings
