"""Commas in folders and passwords, a lost GPU, and pins beside another package's."""

import os
import tomllib
from urllib.parse import unquote

import hypothesis
import pytest
from hypothesis import strategies
from packaging.requirements import Requirement

from kernelpkg.settings import Settings, load_settings
from tests.support.program import REPO


def settings_of(**variables):
    variables = {f"KERNELPKG_{name.upper()}": str(value) for name, value in variables.items()}
    settings = load_settings({"KERNELPKG_CONFIG": os.devnull, **variables})
    assert load_settings(settings.to_environment()) == settings
    return settings


@pytest.mark.parametrize("name", ["cuda=13,arch=90", "a, b,c", "job@2", "12:00,100%2C"])
def test_a_separator_in_a_folders_name_is_part_of_it(name, tmp_path, monkeypatch):
    (folder := tmp_path / name).mkdir()
    monkeypatch.chdir(folder)
    here, url = f"{folder}/registry", "https://host/kernels"
    assert settings_of(registry=f"{url},./registry,/other").registry == (url, here, "/other")
    assert settings_of(registry=f"/other,{here}, {url}").registry == ("/other", here, url)
    assert settings_of(path=f"layer:{folder}/layer").path == (folder / "layer",) * 2


def test_any_folder_reaches_another_process():
    settings = Settings(registry=("https://host:8443", "/not/there,yet/job@2 ", "/other"))
    assert load_settings(settings.to_environment()) == settings


@hypothesis.given(strategies.text("a1,,/?#@:.~=", min_size=1))
def test_no_part_of_a_password_becomes_a_folder(password):
    url = f"https://user:{password}@host/kernels"
    registries = settings_of(registry=f"/first,{url},/last").registry
    assert list(map(unquote, registries)) == ["/first", url, "/last"]


def test_the_nvcc_extra_holds_all_of_the_compilers_parts_to_torchs_toolkit():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    (toolkit,) = map(Requirement, project["optional-dependencies"]["nvcc"])
    assert toolkit.specifier.contains("13.0.2") and {"nvcc", "crt", "nvvm"} <= toolkit.extras
