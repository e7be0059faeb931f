"""Run the plug-in model of docs/models.md with the command from that page."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from models.synthetic_scenes import make_label_map, render_image
from PIL import Image

from coseg import load_model
from coseg.io.archive import load_archive

DOC_PAGE = Path(__file__).parents[2] / "docs/models.md"
CLASS_IDS_BY_IMAGE = [(1, 2), (2, 1), (1, 1), (1,), ()]


def test_plugin_documented_model_segments_images(tmp_path, monkeypatch):
    section = DOC_PAGE.read_text(encoding="utf-8").partition("## Your own model")[2]
    code_blocks = dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))
    (tmp_path / "palette.py").write_text(code_blocks["python"])
    (tmp_path / "palette.yaml").write_text(code_blocks["yaml"])
    (tmp_path / "photos").mkdir()
    for index, class_ids in enumerate(CLASS_IDS_BY_IMAGE):
        Image.fromarray(render_image(make_label_map(*class_ids), index)).save(
            tmp_path / f"photos/{index}.png"
        )

    command = [
        sys.executable,
        "-m",
        *shlex.split(code_blocks["sh"]),
        "--cores",
        "1",
        "--set",
        "auction.rounds=1",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert process.returncode == 0, process.stderr
    assert load_archive(tmp_path / "out" / "model/arrays.npz")["model0"]["scores"].shape == (
        12**3,
        3,
    )
    monkeypatch.chdir(tmp_path)
    assert (
        load_model("out").predict(render_image(make_label_map(2, 2), 9)).mask == make_label_map(2, 2)
    ).mean() > 0.97
    for index, class_ids in enumerate(CLASS_IDS_BY_IMAGE):
        mask = np.array(Image.open(tmp_path / f"out/masks/{index}.png"))
        assert (mask == make_label_map(*class_ids)).mean() > 0.97
