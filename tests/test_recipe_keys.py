"""Published bundles are filed under these keys. A change to one would make every client miss."""

import json

import pytest

from kernelpkg.sources.find import find
from tests.flashinfer.installs import APP, install, using
from tests.support.program import REPO, finish, start

MANIFESTS = {
    "manifests/topk": "0b5139acb34881dde3527a31bb94d74377cf9ef2e1f91429111d18085cd585a5",
    "manifests/moe": "dbc813424a21b9b13f9d9877d2a499866072c7af97f6e737a7fd12a5d1c9f543",
    "manifests/sparse_metadata": "88b29bdc385cd923087e8815429b1e2568000d85925d74b4ab3492158d75a3e1",
    "examples/scale": "6799dc2623bf03e9e9806944109cb830e2b05b17228ded523f4475e64b3b1156",
    "examples/saxpy": "2c67767a26c6656b2a11de2b0123d937a199bafc09c8bdabe332b65d471cae8d",
    "cache/v1/sources/table": "8325021d8d7e5cf5f0245c794d6fc7b5619ac88ff2759749b898bb1a1c3f0b45",
}
# By name, arch and CUDA version, with FlashInfer 0.7.2.
FLASHINFER = {
    "topk 9.0 13.0": "ddbe70c1715b08fb356b216cebb364bb9d8ce1772a7a17084be36f27b87dbb8c",
    "sparse_metadata 9.0 13.0": "664c36292aa46d7f065dc87aa266a431da0021da3f6c9a2c3b626806d6ef4ac0",
    "moe_routing 10.0 12.8": "24aefbf3c181d12fe2b008292eb4ec96711c8b5944eeee9330261b06e8b463c1",
    "fused_moe 9.0 13.0": "ca37da9442948b84c7c5aa32bed4fb9d270b5e0687d21b6b52223cd2c78a8353",
    "sampling 8.0 13.0": "c5280f48a74af32bc5386d9f716781bc6e7c9c436073122aa567015219379d12",
}


@pytest.mark.parametrize("folder", MANIFESTS)
def test_a_manifests_key(folder):
    assert find(str(REPO / folder))[0].sources.key == MANIFESTS[folder]


def test_flashinfers_keys(tmp_path):
    process = start(APP / "keys.py", *FLASHINFER, env=using(install("0.7.2"), tmp_path))
    answers = json.loads(finish(process).stdout)
    assert {question: key for question, (_, key, _) in answers.items()} == FLASHINFER
