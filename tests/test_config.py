import re
from pathlib import Path

import pytest
import yaml

from coseg.config import flatten_settings, parse_assignments, read_settings, resolve_config
from coseg.errors import CosegError

ROOT = Path(__file__).parents[1]


def test_resolve_config_layers_overrides_over_preset_and_defaults():
    config = resolve_config(
        {"preset": "mfc", **parse_assignments(["auction.beam=3", "groups.easy=2024", "k=4"])}
    )
    assert (config.auction["beam"], config.groups["easy"], config.k) == (3, "2024", 4)
    assert config.outlines["rounds"] == 0
    assert config.shard_size == resolve_config({}).shard_size


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["auction.baem=3"], "unknown setting 'auction.baem'; did you mean 'auction.beam'?"),
        (["sead=3"], "did you mean 'seed'?"),
        (["auction.beam=0"], "setting 'auction.beam': input should be greater than or equal to 1"),
        (["outlines.per_group={a: {delta: 1}}"], "unknown setting 'outlines.per_group.a.delta'"),
        (["outlines.descriptor=shape"], "setting 'outlines.descriptor'"),
        (["k=many"], "k must be auto or a whole number"),
        (["min_score=40"], "min_score must be auto or a number from 0 to 1, not 40"),
        (["min_area=0.5"], "min_area must be a whole number of pixels, 0 or more, not 0.5"),
        (["objects.partial_labels=some"], "objects.partial_labels must be auto, true or false, not 'some'"),
        (["k=2", "preset=multigroup"], "finds one foreground"),
        (["preset=best"], "choose from default, mfc, multigroup"),
        (["groups.between=sift"], "'sift' needs dense_sift in features.kinds"),
        (["beam"], "--set takes KEY=VALUE"),
    ],
)
def test_resolve_config_invalid_setting_is_named(assignments, message):
    with pytest.raises(CosegError, match=re.escape(message)):
        resolve_config(parse_assignments(assignments))


def test_read_settings_accepts_utf16_with_crlf(tmp_path):
    (tmp_path / "mine.yaml").write_bytes("k: 3\r\ngroups:\r\n  easy: été\r\n".encode("utf-16"))
    assert read_settings(tmp_path / "mine.yaml") == {"k": 3, "groups": {"easy": "été"}}


def test_default_config_every_key_has_comment():
    text = (ROOT / "config.yaml").read_text(encoding="utf-8")
    for key in flatten_settings(yaml.safe_load(text)):
        assert re.search(rf"^ *{key.rpartition('.')[2]}:.* # \w", text, re.MULTILINE), key


@pytest.mark.parametrize("page", ["configuration", "groups"])
def test_resolve_config_accepts_documented_settings(page):
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    blocks = [yaml.safe_load(block) for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)]
    assert blocks
    for block in blocks:
        assert flatten_settings(block).items() <= flatten_settings(resolve_config(block).to_json()).items()
