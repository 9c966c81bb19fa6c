import shutil
import subprocess
import sys

import pytest

from tests.support.program import REPO, environment, kernelpkg

OUR_KERNELS = "^(topk_|sparse_metadata|route_|sort_assignments|scatter_tokens|combine_)"


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool, cache):
    """Runs the tests with "small" in their names. Each tensor is an allocation of its own."""
    kernelpkg("prewarm", "topk", "sparse_metadata", "moe")  # outside the sanitizer
    sanitizer = ["compute-sanitizer", f"--tool={tool}", f"--kernel-name=regex={OUR_KERNELS}"]
    # cuda-bindings asks the driver for functions that it may not have, which counts as an error.
    options = ["--error-exitcode=1", "--launch-timeout=120", "--report-api-errors=no"]
    tests = [sys.executable, "-m", "pytest", "-q", "tests/ops", "-k", "test_small and kernel"]
    result = subprocess.run(
        [*sanitizer, *options, *tests],
        cwd=REPO,
        env=environment({"PYTORCH_NO_CUDA_MEMORY_CACHING": 1, "BUILT_OPS_CACHE": cache}),
        check=False,
    )
    assert result.returncode == 0
