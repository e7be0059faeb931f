"""The JSON and JPEG routes of the review page. Requests identify an image by a key, never by a path."""

import inspect
import json
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import cv2
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from coseg.core import masks
from coseg.errors import CosegError
from coseg.formats.results import encoding
from coseg.formats.results.filenames import escape_name, get_preview_paths, hash_stem
from coseg.io import paths
from coseg.report.page import ASSET_DIRECTORY, format_title
from coseg.report.prediction import PredictedInstance
from coseg.review.actions import Review
from coseg.review.run_reader import ImageSummary
from coseg.review.session import PREFETCH_IMAGE_COUNT, ProgressCallback

THUMBNAIL_INDEX = 0  # in the result of `get_preview_paths`
VIEW_INDEX = 1
CROP_JPEG_QUALITY = 95

Point = tuple[float, float]
Json = dict[str, Any]


class ActionRequest(BaseModel, extra="forbid", allow_inf_nan=False):
    """The body of POST /act: the name of a `Review` method, and its keyword arguments."""

    method: Literal[
        "add", "grow", "trim", "split", "join", "paint", "erase", "remove", "relabel", "clear",
        "accept", "reopen", "add_class", "rename_class", "merge_classes", "drop_class", "undo", "redo",
    ]  # fmt: skip
    photo: str = ""
    id: int = 0
    ids: list[int] = []
    name: str | int = ""
    which: int = 0
    members: list[int] = []
    point: Point | None = None
    box: tuple[float, float, float, float] | None = None
    line: tuple[Point, Point] | None = None
    stroke: list[Point] = []
    radius: float = 0


class QueueRequest(BaseModel):
    """The body of POST /queue."""

    keys: set[str]  # of the images that the user has skipped


class BackgroundSave:
    """Runs `save`, the page's Finish, on a thread, so that a reloaded page or another tab can poll it."""

    def __init__(self, save: Callable[[ProgressCallback], object]) -> None:
        self._save, self._cancelled, self._start_lock = save, threading.Event(), threading.Lock()
        self._thread = threading.Thread()
        self.status: Json = {"state": "idle", "phases": []}

    def start(self) -> None:
        """Start a save, unless one is running."""
        with self._start_lock:
            if self.status["state"] != "running":
                self._cancelled.clear()
                self.status = {"state": "running", "phases": []}
                self._thread = threading.Thread(target=self._run_save)
                self._thread.start()

    def close(self) -> None:
        """Cancel a running save, and join its thread."""
        self._cancelled.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run_save(self) -> None:
        final_status = {"state": "failed", "error": "Something went wrong. The terminal has the details."}
        try:
            self._save(self._record_progress)
            final_status = {"state": "done"}
        except (CosegError, OSError) as error:
            final_status["error"] = str(error)
        finally:
            self.status = self.status | final_status

    def _record_progress(self, phases: Mapping[str, tuple[int, int]]) -> None:
        if self._cancelled.is_set():
            raise CosegError("the review was stopped")
        self.status = self.status | {"phases": [[name, *counts] for name, counts in phases.items()]}


class Routes:
    """The request handlers for one `review`."""

    def __init__(self, review: Review) -> None:
        self._review, self.save_task = review, BackgroundSave(self._save_review)
        self._index_images()

    def list_routes(self) -> list[BaseRoute]:
        return [
            _make_route("GET /state", lambda _: self._encode_state()),
            _make_route("GET /classes", lambda _: self._encode_classes()),
            _make_route("GET /photos", lambda _: self._encode_summaries()),
            _make_route("GET /photos/{key}", lambda _, key: self._encode_image(self._get_summary(key).path)),
            _make_route("GET /photos/{key}/glance", lambda _, key: self._encode_known_instances(key)),
            _make_route(
                "GET /photos/{key}/thumb.jpg", lambda _, key: self._read_preview(key, THUMBNAIL_INDEX)
            ),
            _make_route("GET /photos/{key}/view.jpg", lambda _, key: self._read_preview(key, VIEW_INDEX)),
            _make_route(
                "GET /photos/{key}/{left:int}/{top:int}/{right:int}/{bottom:int}/{scale:float}.jpg",
                self._encode_crop,
            ),
            _make_route("POST /queue", self._encode_queue),
            _make_route("POST /act", self._apply_action),
            _make_route("POST /finish", lambda _: self._start_save()),
            Mount("/shared", StaticFiles(directory=ASSET_DIRECTORY / "shared")),
            Mount("/", StaticFiles(directory=Path(__file__).with_name("assets"), html=True)),
        ]

    def _index_images(self) -> None:
        self._summaries = {_make_image_key(summary): summary for summary in self._review.list_summaries()}

    def _save_review(self, on_progress: ProgressCallback) -> None:
        self._review.save(on_progress)
        self._index_images()  # the run may have scanned new images

    def _get_summary(self, key: str) -> ImageSummary:
        """Return the summary of the image `key` as it was indexed. Its state and classes may be stale."""
        if key not in self._summaries:
            raise CosegError(f"this run has no such photo: unknown key {key!r}")
        return self._summaries[key]

    def _encode_state(self) -> Json:
        """Return all that an action can change besides its image, in a size independent of the run's."""
        review, save_status = self._review, self.save_task.status
        if save_status["state"] in ("running", "failed"):  # the review rejects calls until a save succeeds
            return {"saving": save_status}
        progress = review.progress()
        return {
            "saving": save_status,
            "title": format_title(review.image_directory),
            "report": escape_name(str(review.output_directory / paths.REPORT)),
            "notices": list(map(escape_name, review.notices)),
            "classes": [
                {"label": class_id, "name": escape_name(name), "colour": encoding.format_css_colour(class_id)}
                for class_id, name in review.names.items()
            ],
            "accepted": progress.accepted,
            "total": progress.total,
            "recent": progress.recent,
            "learns": review.is_trainable,
            "unsaved": review.has_unsaved_changes,
            "can_undo": review.can_undo,
            "can_redo": review.can_redo,
        }

    def _encode_classes(self) -> Json:
        review = self._review
        image_counts = Counter(
            class_id for summary in review.list_summaries() for class_id in summary.class_ids
        )
        classes = [
            {
                "label": class_id,
                "photos": image_counts[class_id],
                "examples": [
                    _encode_summary(review.get_summary(image_path)) | {"box": box_xywh}
                    for image_path, box_xywh in review.list_examples(class_id)
                ],
            }
            for class_id in review.names
        ]
        return {"classes": classes}

    def _encode_summaries(self) -> Json:
        return {"photos": list(map(_encode_summary, self._review.list_summaries()))}

    def _encode_image(self, image_path: str) -> Json:
        instances = self._review.objects(image_path)  # first, since detection updates the summary
        return _encode_summary(self._review.get_summary(image_path)) | {
            "objects": _encode_instances(instances)
        }

    def _encode_known_instances(self, key: str) -> Json:
        return {"objects": _encode_instances(self._review.list_known_instances(self._get_summary(key).path))}

    def _read_preview(self, key: str, preview_index: int) -> bytes:
        relative_path = get_preview_paths(self._get_summary(key).stem)[preview_index]
        return (self._review.output_directory / relative_path).read_bytes()

    def _encode_crop(
        self, _: bytes, key: str, left: int, top: int, right: int, bottom: int, scale: float
    ) -> bytes:
        """Return a JPEG of the visible box at `scale` (at most 1), so that large images load quickly."""
        summary, requested_box = self._get_summary(key), (left, top, right, bottom)
        box_xyxy = masks.intersect_boxes(requested_box, (0, 0, summary.width, summary.height))
        if box_xyxy is None:
            raise CosegError(
                f"the crop {requested_box} lies outside the photo, which is {summary.width}×{summary.height}"
            )
        crop = self._review.get_pixels(summary.path)[masks.box_to_slices(box_xyxy)]
        size = [max(round(length * min(scale, 1)), 1) for length in crop.shape[1::-1]]
        return encoding.encode_jpeg(cv2.resize(crop, size, interpolation=cv2.INTER_AREA), CROP_JPEG_QUALITY)

    def _encode_queue(self, body: bytes) -> Json:
        """Return the next images of the queue, without the skipped ones that `body` lists."""
        skipped_keys = QueueRequest.model_validate_json(body).keys & self._summaries.keys()
        skipped_paths = {self._summaries[key].path for key in skipped_keys}
        remaining_paths = (path for path in self._review.queue() if path not in skipped_paths)
        next_paths = islice(remaining_paths, PREFETCH_IMAGE_COUNT)
        return {"photos": [_encode_summary(self._review.get_summary(path)) for path in next_paths]}

    def _start_save(self) -> Json:
        self.save_task.start()
        return self._encode_state()

    def _apply_action(self, body: bytes) -> Json:
        """Call the method in `body`, and return the changed image, any created id, and the state."""
        arguments = ActionRequest.model_validate_json(body).model_dump(exclude_unset=True)
        method_name = arguments.pop("method")
        if "photo" in arguments:
            arguments["photo"] = self._get_summary(arguments["photo"]).path
        method = getattr(self._review, method_name)
        try:
            inspect.signature(method).bind(**arguments)
        except TypeError as error:
            raise CosegError(f"{method_name}: {error}") from None
        result = method(**arguments)
        image_path = result if method_name in ("undo", "redo") else arguments.get("photo")
        return {
            "photo": image_path and self._encode_image(image_path),
            "made": result if method_name == "add_class" else getattr(result, "id", None),
            "state": self._encode_state(),
        }


def _encode_instances(instances: list[PredictedInstance]) -> list[Json]:
    return [
        {
            "id": instance.id,
            "label": instance.class_id,
            "score": instance.score,
            "box": instance.box,
            "rings": encoding.trace_contours(instance.cropped_mask, encoding.CONTOUR_TOLERANCE),
        }
        for instance in instances
    ]


def _make_image_key(summary: ImageSummary) -> str:
    return hash_stem(summary.stem).replace("/", "")


def _encode_summary(summary: ImageSummary) -> Json:
    return {
        "key": _make_image_key(summary),
        "path": escape_name(summary.path),
        "size": (summary.width, summary.height),
        "state": summary.state,
        "confidence": round(summary.confidence, 4),
        "labels": summary.class_ids,
        "count": summary.instance_count,
    }


def _make_route(method_and_path: str, handler: Callable[..., Json | bytes]) -> Route:
    """Route to `handler`, which takes the body and the path parameters, and returns JSON or a JPEG.

    It runs on a worker thread, so it may block. Its expected errors become responses with status 400.
    """
    http_method, url_path = method_and_path.split()

    def build_response(body: bytes, path_parameters: Json) -> Response:
        content: Json | bytes
        try:
            content, status_code = handler(body, **path_parameters), 200
        except ValidationError as error:
            first_error = error.errors()[0]
            message = " ".join([*map(str, first_error["loc"][:1]), first_error["msg"]])
            content, status_code = {"error": message}, 400
        except (CosegError, OSError) as error:
            content, status_code = {"error": escape_name(str(error))}, 400
        if isinstance(content, bytes):
            return Response(content, media_type="image/jpeg")
        return Response(
            json.dumps(content, separators=(",", ":")), status_code, media_type="application/json"
        )

    async def handle_request(request: Request) -> Response:
        return await run_in_threadpool(build_response, await request.body(), request.path_params)

    return Route(url_path, handle_request, methods=[http_method])
