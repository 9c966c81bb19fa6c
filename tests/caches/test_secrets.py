"""A recording holds no token, key or password."""

import os
from pathlib import Path

import pytest

from kernelpkg.capture import secrets
from tests.caches.kit import GEMM, OTHER_GEMM, record, tool
from tests.support.bundles import snapshot
from tests.support.program import kernelpkg

SECRET = "sk-7f3a9c"


def recorded():
    return snapshot(Path("recorded"))


def test_only_the_allowed_files_of_vllms_cache_are_recorded():
    graphs = "VLLM_CACHE_ROOT:torch_compile_cache/abc/rank_0_0/backbone"
    others = "gpu_p2p_access_cache_for_0.json", "assets/a.png", "startup_plan/p.json"
    record(
        f"{graphs}/artifact_0",
        f"{graphs}/cache_key_factors.json",
        *(f"VLLM_CACHE_ROOT:{name}" for name in others),
    )
    assert sorted(map(os.path.basename, recorded())) == ["artifact_0", "module.toml"]


@pytest.mark.parametrize(
    ("env", "prefix", "name"),
    [
        ({"VLLM_API_KEY": SECRET}, "", "VLLM_API_KEY"),
        ({"MIRROR": f"https://ann:{SECRET}@example.com"}, "", "MIRROR"),
        ({}, 'export HF_TOKEN=$(cat token); sh -c "sleep 0.3"; ', "HF_TOKEN"),
    ],
)
def test_an_entry_with_a_secret_is_refused_whole_and_the_others_are_kept(env, prefix, name):
    Path("token").write_text(SECRET)
    script = f"""{prefix}cd "$DG_JIT_CACHE_DIR"; mkdir bad good
        echo code > bad/k.cubin; echo code > good/k.cubin; cat "$OLDPWD/token" > bad/log"""
    result = kernelpkg("record", "-o", "recorded", "--", "sh", "-c", script, env=env, code=1)
    assert f"bad/log holds the value of {name}" in result.stderr and SECRET not in result.stderr
    assert sorted(recorded()) == [
        "caches~deepgemm/files/good/k.cubin",
        "caches~deepgemm/module.toml",
    ]


def test_a_secret_in_a_files_name_is_refused_and_is_not_printed():
    result = record(f"DG_JIT_CACHE_DIR:{SECRET}/k.cubin", env={"DB_PASSWORD": SECRET}, code=1)
    assert SECRET not in result.stderr and not recorded()


def test_a_secret_that_python_sets_is_refused():
    Path("token").write_text(SECRET)
    *python, script, file = tool(GEMM)
    dotenv = "import os; os.environ['HF_TOKEN'] = os.environ['CONTENT'] = open('token').read()"
    result = kernelpkg("record", "-o", "recorded", *python, dotenv + script, file, code=1)
    assert "holds the value of HF_TOKEN" in result.stderr and not recorded()


@pytest.mark.parametrize(
    "arguments",
    [("sh", "--api-key", "short", SECRET), (f"cd /; vllm serve --api-key '{SECRET}'; true",)],
)
def test_a_hint_does_not_repeat_a_command_that_holds_a_secret(arguments):
    script = "echo code > $DG_JIT_CACHE_DIR/k"
    result = kernelpkg("run", "--require-warm", "--", "sh", "-c", script, *arguments, code=1)
    assert SECRET not in result.stderr and "-- COMMAND" in result.stderr


def test_ordinary_settings_are_not_taken_for_secrets():
    env = {
        "TOKEN_LIMIT": "131072",
        "TOKENIZERS_PARALLELISM": "recorded",
        "SSH_AUTH_SOCK": "recorded",
        "HF_TOKEN_PATH": "recorded",
        "SHORT_KEY": "rec",
    }
    kernelpkg(
        "record",
        "-o",
        "recorded",
        *tool(GEMM, OTHER_GEMM),
        env=env | {"CONTENT": "recorded 131072"},
    )
    assert len(recorded()) == 3


def test_the_forms_that_a_secret_takes():
    found = secrets.in_words(
        ["KERNELPKG_TOKENS=a.com=first-token,b.com=second-token", "--hf-token", 'quo"ted', "MODEL1"]
    )
    assert sorted(found) == ["first-token", 'quo"ted', "second-token"]
    assert secrets.name_of_secret_in(b'{"token": "quo\\"ted"}', found) == "--hf-token"
