"""Convert a mask to polygons with few enough vertices to edit, for formats that have no other shape."""

import heapq
import itertools

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from coseg.core.masks import CroppedMask, find_components

MIN_TOLERANCE = 0.75  # pixels: just enough to straighten the steps of a slanted line
# Of a component's area over its contour length, so every shape loses a similar fraction of its area.
RELATIVE_TOLERANCE = 0.11
CANDIDATE_TOLERANCE_FRACTION = 0.3  # for the first pass, which finds the candidate vertices
MAX_THIN_RATIO = 2  # area over contour length, up to which a polygon is checked by rasterising it
MIN_THIN_IOU = 0.9
MIN_TRUNCATED_IOU = 0.55  # lower, since truncated polygons omit the last row and column by design


def trace_polygons(mask: CroppedMask, truncated: bool = False) -> list[np.ndarray]:
    """Return (n, 2) x and y for each component of `mask`, n ≥ 3, where pixel (0, 0) spans 0 to 1.

    Each encloses the centres of its pixels. `truncated` is for readers such as YOLO's, which cut vertices to
    whole pixels and fill the contour too.
    """
    components = (component.translate(mask.left, mask.top) for component in find_components(mask.pixels))
    return [
        (_trace_component(component.pixels, truncated) + np.array([component.left, component.top])).round(2)
        for component in components
    ]


def join_polygons(polygons: list[np.ndarray]) -> np.ndarray:
    """Return one polygon, in which zero-width bridges connect the nearest vertices of `polygons`."""
    joined = polygons[0]
    for polygon in polygons[1:]:
        squared_distances = np.square(joined[:, None] - polygon).sum(2)
        joint, start = divmod(int(squared_distances.argmin()), len(polygon))
        joined = np.concatenate([joined[: joint + 1], polygon[start:], polygon[: start + 1], joined[joint:]])
    return joined


def _trace_component(mask: np.ndarray, truncated: bool) -> np.ndarray:
    contour, is_pinned = _trace_contour(mask)
    tolerance = max(MIN_TOLERANCE, RELATIVE_TOLERANCE * np.count_nonzero(mask) / len(contour))
    vertex_indices = _find_candidate_vertices(
        contour, is_pinned, max(MIN_TOLERANCE, CANDIDATE_TOLERANCE_FRACTION * tolerance)
    )
    vertex_indices = _remove_vertices(contour, vertex_indices, is_pinned, tolerance)
    vertices = contour[vertex_indices].astype(float)
    if tolerance > MIN_TOLERANCE:
        vertices += _compute_vertex_offsets(contour, vertex_indices) * ~is_pinned[vertex_indices, None]
    vertices = vertices.clip(0, np.array(mask.shape[::-1]) - 1)
    if truncated:  # a quarter into the pixel, so that readers that round land on it as well
        vertices = vertices.round() + 0.25
    else:  # in the outer part of the pixel
        (x, y), padded = contour[vertex_indices].T, np.pad(mask, (0, 1))
        vertices += np.where(np.transpose([padded[y, x + 1], padded[y + 1, x]]), 0.25, 0.75)
    polygon = np.resize(vertices, (max(len(vertices), 3), 2))
    is_thin = np.count_nonzero(mask) <= MAX_THIN_RATIO * len(contour)
    if is_thin and _compute_fill_iou(polygon, mask) < (MIN_TRUNCATED_IOU if truncated else MIN_THIN_IOU):
        return _trace_thin_component(mask)
    return polygon


def _trace_thin_component(mask: np.ndarray) -> np.ndarray:
    """Trace `mask` at twice its resolution, where the two sides of a one-pixel line no longer coincide."""
    contour, is_pinned = _trace_contour(mask.repeat(2, axis=0).repeat(2, axis=1))
    for tolerance in (MIN_TOLERANCE, 0.4, 0.01):
        vertex_indices = _remove_vertices(
            contour, _find_candidate_vertices(contour, is_pinned, tolerance), is_pinned, tolerance
        )
        polygon = (contour[vertex_indices] + 0.5) / 2
        if _compute_fill_iou(polygon, mask) >= MIN_THIN_IOU:
            break
    return polygon


def _compute_fill_iou(polygon: np.ndarray, mask: np.ndarray) -> float:
    """Return the IoU of `mask` with `polygon` as pycocotools rasterises it."""
    filled = coco_mask.frPyObjects([polygon.ravel().tolist()], *mask.shape)
    return coco_mask.iou(filled, [coco_mask.encode(np.asfortranarray(mask, np.uint8))], [0]).item()


def _trace_contour(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the contour (n, 2), with holes attached by zero-width bridges, and which (n,) end a bridge."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    contour, *holes = sorted((points[:, 0] for points in contours), key=_get_contour_order)
    # The first point is always a vertex, so start at a true corner.
    contour = np.roll(contour, -np.square(contour - contour.mean(0)).sum(1).argmax(), axis=0)
    is_pinned = np.zeros(len(contour), bool)
    for hole in holes:
        hole = np.roll(hole, -hole[:, 1].argmin(), axis=0)
        x, y = hole[0]
        # Straight up, the component ends on its outer contour or on a higher hole: both are traced by now.
        empty_rows = np.flatnonzero(mask[:y, x] == 0)
        joint = int((contour == (x, empty_rows[-1] + 1 if len(empty_rows) else 0)).all(axis=1).argmax())
        detour = np.concatenate([hole, hole[:1], contour[joint : joint + 1]])
        is_bridge_end = np.zeros(len(detour), bool)
        is_pinned[joint] = is_bridge_end[0] = is_bridge_end[-2:] = True
        contour = np.insert(contour, joint + 1, detour, axis=0)
        is_pinned = np.insert(is_pinned, joint + 1, is_bridge_end)
    return contour, is_pinned


def _get_contour_order(contour: np.ndarray) -> tuple[bool, int]:
    """Return a sort key that puts the outer contour first, and then the holes from top to bottom."""
    return cv2.contourArea(contour, oriented=True) > 0, contour[:, 1].min()


def _find_candidate_vertices(contour: np.ndarray, is_pinned: np.ndarray, tolerance: float) -> list[int]:
    """Return the indices in the closed `contour` of its Douglas-Peucker vertices at `tolerance`."""
    closed = np.concatenate([contour, contour[:1]])
    vertex_indices = sorted(
        {0, len(contour) // 3, 2 * len(contour) // 3, *np.flatnonzero(is_pinned).tolist()}
    )
    arcs = list(itertools.pairwise([*vertex_indices, len(contour)]))
    while arcs:
        start, stop = arcs.pop()
        distances = _compute_chord_distances(closed[start : stop + 1])
        if distances.max() > tolerance:
            vertex_indices.append(farthest := start + int(distances.argmax()))
            arcs += [(start, farthest), (farthest, stop)]
    return sorted(vertex_indices)


def _remove_vertices(
    contour: np.ndarray, vertex_indices: list[int], is_pinned: np.ndarray, tolerance: float
) -> list[int]:
    """Greedily remove the vertex that adds the least error, while the error is within `tolerance`."""
    closed = np.concatenate([contour, contour[:1]])
    pairs = list(itertools.pairwise([*vertex_indices, len(contour)]))
    successors, predecessors = dict(pairs), {stop: start for start, stop in pairs}
    heap: list[tuple[float, int, int, int]] = []

    def push_candidate(vertex: int) -> None:
        if 0 < vertex < len(contour) and not is_pinned[vertex]:
            start, stop = predecessors[vertex], successors[vertex]
            heapq.heappush(
                heap, (_compute_chord_distances(closed[start : stop + 1]).max(), start, vertex, stop)
            )

    for vertex in vertex_indices:
        push_candidate(vertex)
    while heap and heap[0][0] <= tolerance and len(successors) > 3:
        _, start, vertex, stop = heapq.heappop(heap)
        if successors.get(start) == vertex and successors[vertex] == stop:  # else the entry is stale
            del successors[vertex]
            successors[start], predecessors[stop] = stop, start
            push_candidate(start)
            push_candidate(stop)
    return list(successors)


def _compute_chord_distances(arc: np.ndarray) -> np.ndarray:
    """Return the distance of each point of `arc` from the chord between its ends."""
    points = (arc - arc[0]).astype(float).view(complex)[:, 0]
    chord = points[-1]
    return np.abs(points - chord * (points / chord).real.clip(0, 1) if chord else points)


def _compute_vertex_offsets(contour: np.ndarray, vertex_indices: list[int]) -> np.ndarray:
    """Return the offsets (n, 2) of the vertices after which the polygon has about the contour's area.

    With vertices on the contour, a round object would lose a sliver along every side.
    """
    points = contour.astype(float).view(complex)[:, 0]
    vertices, ends = points[vertex_indices], np.roll(points[vertex_indices], -1)
    doubled_arc_areas = np.add.reduceat((points.conj() * np.roll(points, -1)).imag, vertex_indices)
    slivers = (doubled_arc_areas - (vertices.conj() * ends).imag) / 2
    # Each side's sliver is shared by its two vertices. Moving one by s adds s × its span / 2 to the area.
    spans, lengths = ends - np.roll(vertices, 1), np.abs(ends - vertices)
    depths = (slivers + np.roll(slivers, 1)) / np.maximum(lengths + np.roll(lengths, 1), 1)
    shifts = -1j * depths * spans / np.maximum(np.abs(spans), 1)
    return np.column_stack([shifts.real, shifts.imag])
