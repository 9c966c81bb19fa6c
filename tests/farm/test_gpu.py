"""What each compiler of this machine builds gives the right numbers."""

import pytest

from tests.farm.kit import SLIM, real
from tests.support.program import REPO, python

pytestmark = pytest.mark.gpu

RUN = """
    import sys, torch, kernelpkg
    x = torch.arange(1000.0, device="cuda")
    y = torch.zeros_like(x)
    module = kernelpkg.get(sys.argv[1])
    assert module.wait(300)
    if module.name == "scale":
        module.kernels.scale[4, 256](x, y, 1000)
    else:
        module.load().saxpy(2.0, x, y)
    assert torch.equal(y, 2 * x)
"""


@pytest.mark.parametrize(
    ("example", "compiler"), [("scale", "nvcc"), ("scale", "nvrtc"), ("saxpy", "nvcc")]
)
def test_an_example_runs(example, compiler):
    real(compiler)
    folder = REPO / "examples" / example
    python(RUN, folder, env=SLIM if compiler == "nvrtc" else None)
