"""pyproject.toml, the pinned versions and the conda environment agree."""

import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEPENDENCIES = {dependency.name: dependency for dependency in map(Requirement, PROJECT["dependencies"])}
CONSTRAINT_LINES = (ROOT / "envs/constraints.txt").read_text().splitlines()
PINS = [Requirement(pin) for line in CONSTRAINT_LINES if (pin := line.partition("#")[0].strip())]
CONDA_DEPENDENCIES = yaml.safe_load((ROOT / "envs/coseg.yaml").read_text())["dependencies"]


def test_constraints_pin_each_dependency_once_within_its_range():
    pins = [pin for pin in PINS if pin.name in DEPENDENCIES]
    assert sorted(pin.name for pin in pins) == sorted(DEPENDENCIES)
    assert all(str(pin.specifier).removeprefix("==") in DEPENDENCIES[pin.name].specifier for pin in pins)


def test_python_version_matches_in_all_files():
    version = (ROOT / ".python-version").read_text().strip()
    assert PROJECT["requires-python"] == f">={version}"
    assert f"python={version}" in CONDA_DEPENDENCIES


def test_conda_environment_has_all_pins_except_snakemake():
    pip_requirements = CONDA_DEPENDENCIES[-1]["pip"]
    assert set(map(Requirement, pip_requirements)) == {
        pin for pin in PINS if pin.name in DEPENDENCIES.keys() - {"snakemake"}
    }
