"""Time whole runs beside the GrabCut loop, on the same photos and cores, and print the table.

    python benchmarks/speed.py PHOTOS WORK [PART...]

PHOTOS is searched for files under folders named `photos`, as in a benchmark suite. WORK must be new.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import cv2
import psutil
from grabcut import run_grabcut_on_directory
from PIL import Image, ImageEnhance, ImageOps

from coseg import load, load_model
from coseg.runner.messages import format_table

CORE_COUNT = os.cpu_count()
REPEAT_COUNT = 5
COSEG_COMMAND = [sys.executable, "-m", "coseg"]
# The title, the image count, coseg's seconds and GrabCut's seconds.
TimingRow = tuple[str, int, float, float | None]


def time_call(action: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def time_command(*arguments: object, cwd: Path | None = None) -> float:
    return time_call(
        lambda: subprocess.run(list(map(str, arguments)), check=True, capture_output=True, cwd=cwd)
    )


def make_image_directory(
    source_paths: list[Path], directory: Path, image_count: int, size: tuple[int, int] | None = None
) -> Path:
    """Fill `directory` with `image_count` images sampled evenly from `source_paths`, and return it.

    Images beyond the number of sources are altered copies. `size` is the (width, height) to resize to.
    """
    directory.mkdir(parents=True)
    step = max(1, len(source_paths) // image_count)
    for index in range(image_count):
        copy_index, source_index = divmod(index * step, len(source_paths))
        target_path = directory / f"{index:05}.jpg"
        if not copy_index and not size:
            shutil.copy(source_paths[source_index], target_path)
            continue
        with Image.open(source_paths[source_index]) as image:
            altered = ImageEnhance.Brightness(image.convert("RGB")).enhance(1 + 0.02 * copy_index)
            altered = altered.crop((copy_index, copy_index, image.width, image.height))
            altered.resize(size or altered.size, Image.Resampling.BICUBIC).save(target_path, quality=92)
    return directory


def benchmark_small(source_paths: list[Path], work_directory: Path) -> Iterator[TimingRow]:
    """Time runs on 20 images. Short timings are noisy, so interleave the entry points and report medians."""
    image_directory = make_image_directory(source_paths, work_directory / "photos", 20)
    output_directory = work_directory / "out"
    command = [*COSEG_COMMAND, "run", image_directory, "-o", output_directory, "-k", 1]
    snakemake_command = [sys.executable, "-m", "snakemake", "--cores", "all", "--config", "foregrounds=1"]
    commands_by_title = {
        "`-k 1` from Python": [
            sys.executable,
            "-c",
            f"import coseg; coseg.run({str(image_directory)!r}, {str(output_directory)!r}, k=1)",
        ],
        "`-k 1` by plain Snakemake": [
            *snakemake_command,
            f"photos={image_directory}",
            f"out={output_directory}",
        ],
        "`-k 1`": command,
    }
    baseline_durations, durations_by_title = [], {title: [] for title in commands_by_title}
    for _ in range(REPEAT_COUNT):
        baseline_durations.append(
            time_call(
                lambda: run_grabcut_on_directory(image_directory, work_directory / "grabcut", CORE_COUNT)
            )
        )
        for title, arguments in commands_by_title.items():
            shutil.rmtree(output_directory, ignore_errors=True)
            durations_by_title[title].append(time_command(*arguments, cwd=Path(__file__).parents[1]))
    baseline_seconds = median(baseline_durations)
    yield from (
        (title, 20, median(durations), baseline_seconds) for title, durations in durations_by_title.items()
    )
    yield "the same again", 20, time_command(*command), None
    (work_directory / "labels").mkdir()
    for mask_path in load(work_directory / "out").photos.query("status == 'ok'")["mask"][:4]:
        shutil.copy(work_directory / "out" / mask_path, work_directory / "labels")
    labelled_command = [
        *COSEG_COMMAND,
        "run",
        image_directory,
        "-o",
        work_directory / "labelled",
        "--labels",
        work_directory / "labels",
    ]
    yield "four of them labelled", 20, time_command(*labelled_command), baseline_seconds
    fine_command = [
        *COSEG_COMMAND,
        "run",
        image_directory,
        "-o",
        work_directory / "fine",
        "-k",
        1,
        "--detail",
        "fine",
    ]
    yield "`-k 1 --detail fine`", 20, time_command(*fine_command), baseline_seconds
    for name in ("out", "labelled"):
        model = load_model(work_directory / name)
        seconds = median(
            time_call(partial(model.predict, image_path)) for image_path in sorted(image_directory.iterdir())
        )
        yield f"`predict` with the model of {name}", 1, seconds, None
    yield from benchmark_follow_up_commands(command, 20, baseline_seconds, work_directory)


def benchmark_follow_up_commands(
    command: list[object], image_count: int, baseline_seconds: float | None, work_directory: Path
) -> Iterator[TimingRow]:
    """Time apply, dataset export and a rerun on the results of `command` in `work_directory`/out."""
    apply_command = [
        *COSEG_COMMAND,
        "apply",
        work_directory / "out",
        work_directory / "photos",
        "-o",
        work_directory / "applied",
    ]
    yield "`coseg apply`", image_count, time_command(*apply_command), baseline_seconds
    for dataset_format in ("yolo", "cutouts"):
        seconds = time_command(
            *COSEG_COMMAND,
            "dataset",
            work_directory / "out",
            "-o",
            work_directory / dataset_format,
            "--format",
            dataset_format,
        )
        yield f"`coseg dataset --format {dataset_format}`", image_count, seconds, None
    with closing(load(work_directory / "out").review()) as review:
        image_path = next(image_path for image_path in reversed(review.queue()) if review.objects(image_path))
        review.accept(image_path)
    yield "a rerun after one accepted photo", image_count, time_command(*command), None


def benchmark_full_set(source_paths: list[Path], work_directory: Path) -> Iterator[TimingRow]:
    image_directory = make_image_directory(source_paths, work_directory / "photos", len(source_paths))
    image_count = len(source_paths)
    baseline_seconds = time_call(
        lambda: run_grabcut_on_directory(image_directory, work_directory / "grabcut", CORE_COUNT)
    )
    command = [*COSEG_COMMAND, "run", image_directory, "-o", work_directory / "out", "-k", 8]
    yield "`-k 8`", image_count, time_command(*command), baseline_seconds
    yield "the same again", image_count, time_command(*command), None
    yield (
        "`coseg evaluate`",
        image_count,
        time_command(*COSEG_COMMAND, "evaluate", work_directory / "out", work_directory / "grabcut"),
        None,
    )
    yield from benchmark_follow_up_commands(command, image_count, baseline_seconds, work_directory)


def benchmark_papers(source_paths: list[Path], work_directory: Path) -> Iterator[TimingRow]:
    image_directory = make_image_directory(source_paths, work_directory / "photos", 100)
    baseline_seconds = time_call(
        lambda: run_grabcut_on_directory(image_directory, work_directory / "grabcut", CORE_COUNT)
    )
    for preset, options in (("mfc", ["-k", "8"]), ("multigroup", ["--groups", "complexity"])):
        seconds = time_command(
            *COSEG_COMMAND,
            "run",
            image_directory,
            "-o",
            work_directory / preset,
            "--preset",
            preset,
            *options,
        )
        yield f"`--preset {preset} {' '.join(options)}`", 100, seconds, baseline_seconds


def benchmark_large(source_paths: list[Path], work_directory: Path) -> Iterator[TimingRow]:
    image_directory = make_image_directory(source_paths[:10], work_directory / "photos", 10, (6000, 4000))
    command = [*COSEG_COMMAND, "run", image_directory, "-o", work_directory / "out", "-k", 1]
    yield "24 megapixels, `-k 1`", 10, time_command(*command), None
    yield from benchmark_follow_up_commands(command, 10, None, work_directory)


def benchmark_crowd(source_paths: list[Path], work_directory: Path) -> Iterator[TimingRow]:
    """Time runs on two images of shaded discs in touching pairs, the first labelled with boxes."""
    for rows, columns in ((9, 14), (18, 28)):
        directory, csv_lines = work_directory / str(rows * columns), ["file,x1,y1,x2,y2"]
        (directory / "photos").mkdir(parents=True)
        disc = ImageOps.colorize(Image.radial_gradient("L").resize((32, 32)), "orange", "maroon")
        disc_mask = Image.radial_gradient("L").resize((32, 32)).point(lambda level: 255 * (level < 180))
        for index in range(2):
            image = Image.effect_noise((48 * columns + 16, 48 * rows + 16), 12).convert("RGB")
            for row, column in product(range(rows), range(columns)):
                x, y = 48 * column - 17 * (column % 2) + 16 + 5 * index, 48 * row + 12 + column % 5
                image.paste(disc, (x, y), disc_mask)
                csv_lines += [f"0.png,{x},{y},{x + 32},{y + 32}"] * (index == 0)
            image.save(directory / f"photos/{index}.png")
        (directory / "boxes.csv").write_text("\n".join(csv_lines))
        seconds = time_command(
            *COSEG_COMMAND, "run", "photos", "-o", "out", "--labels", "boxes.csv", cwd=directory
        )
        detection_count = sum(load(directory / "out").objects["photo"] == "1.png")
        yield f"{rows * columns} objects a photo, of which {detection_count} were found", 2, seconds, None


def measure_snakemake_peak_mib(command: list[str]) -> int:
    """Run `command` and return the peak sampled RSS of its child process, Snakemake, in MiB."""
    process, peak_mib = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak_mib = max([peak_mib, *(child.memory_info().rss >> 20 for child in process.children())])
        time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak_mib


def benchmark_scale(source_paths: list[Path], work_directory: Path) -> Iterator[TimingRow]:
    for image_count in (500, 5000):
        image_directory = make_image_directory(
            source_paths, work_directory / f"photos{image_count}", image_count
        )
        output_directory = work_directory / f"out{image_count}"
        start_time = time.perf_counter()
        snakemake_mib = measure_snakemake_peak_mib(
            [*COSEG_COMMAND, "run", str(image_directory), "-o", str(output_directory), "-k", "8"]
        )
        seconds = time.perf_counter() - start_time
        stages = json.loads((output_directory / "provenance.json").read_bytes())["stages"]
        megabytes = (
            sum(path.stat().st_size for path in (output_directory / "work").rglob("*")) / 1e6 / image_count
        )
        peak_mib = max(stage["peak_mib"] for stage in stages)
        yield (
            f"largest job {peak_mib} MiB, Snakemake {snakemake_mib} MiB, {megabytes:.2f} MB a photo",
            image_count,
            seconds,
            None,
        )


def main() -> None:
    parts = {
        "small": benchmark_small,
        "whole": benchmark_full_set,
        "papers": benchmark_papers,
        "large": benchmark_large,
        "crowd": benchmark_crowd,
        "scale": benchmark_scale,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of: {' '.join(parts)}")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)  # once OpenCV has started threads, the baseline's forked processes would hang
    source_paths = sorted(arguments.photos.resolve().glob("**/photos/**/*.jpg"))
    work_directory = arguments.work.resolve()
    # Download the weights and compile the kernels before timing.
    time_command(
        *COSEG_COMMAND,
        "run",
        make_image_directory(source_paths, work_directory / "warm-photos", 2),
        "-o",
        work_directory / "warm",
    )
    rows = []
    for name in arguments.parts or parts:
        for title, image_count, seconds, baseline_seconds in parts[name](source_paths, work_directory / name):
            rows.append(
                {
                    "work": title,
                    "photos": image_count,
                    "seconds": round(seconds, 1),
                    "a photo": seconds / image_count,
                    "GrabCut": baseline_seconds and round(baseline_seconds, 1),
                    "times faster": baseline_seconds and round(baseline_seconds / seconds, 2),
                }
            )
            print(rows[-1], file=sys.stderr)
    print(format_table(rows))


if __name__ == "__main__":
    main()
