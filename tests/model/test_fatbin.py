import subprocess
from pathlib import Path

import pytest

from kernelpkg.errors import FormatError
from kernelpkg.model.arch import parse_archs
from kernelpkg.model.fatbin import embedded_archs


def test_the_archs_are_those_that_nvcc_made_cubins_for(tmp_path):
    nvcc = Path(pytest.importorskip("nvidia").__path__[0], "cu13/bin/nvcc")
    (tmp_path / "k.cu").write_text("__global__ void fill(int* out) { *out = 1; }")
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in ("80", "90a", "120f")]
    flags += ["-gencode=arch=compute_89,code=compute_89", "-Xfatbin=-compress-all"]
    subprocess.run([nvcc, "-fatbin", *flags, "k.cu", "-o", "k.fatbin"], cwd=tmp_path, check=True)
    image = b"host code" + (tmp_path / "k.fatbin").read_bytes()
    assert embedded_archs(image) == set(parse_archs(["8.0 9.0a 12.0f"]))
    assert embedded_archs(b"host code") is None
    with pytest.raises(FormatError):
        embedded_archs(image[:40])
