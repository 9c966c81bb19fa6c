"""What programs may rely on. A release may add to these lists, and may never take from them."""

import inspect
import json

import click
import pytest

import kernelpkg
from kernelpkg.cli import cli
from tests.support.bundles import write_module
from tests.support.program import kernelpkg as run
from tests.support.program import report

HOST = "--arch --sm --cuda --cuda-version"
FLAGS = {
    "download-kernels": f"--registry {HOST} --lock --dry-run --cpu",
    "prewarm": f"--registry {HOST} --lock --dry-run",
    "run": f"--registry {HOST} --lock --shipped-tuning --require-warm --push --key "
    "--health-url --metrics",
    "status": f"{HOST} --lock",
    "explain": f"--registry {HOST} --lock",
    "list": "--registry",
    "verify": "--remove",
    "doctor": "--registry",
    "init": "-I -D --kernel --arch --sm",
    "record": "-o --output --name --version --publish --key",
    "build": f"{HOST} --publish --key --label --jobs -j --ray --shard --trace --dry-run "
    "--cpu --glibc --vendor --torch",
    "pack": "--name --version --publish --key",
    "toolchain list": "--cpu --glibc",
    "toolchain install": "--with --cpu --glibc",
    "keygen": "",
    "lock": "-o --output --registry --arch --sm --cpu",
    "diff": "--registry",
    "yank": "--registry --arch --sm --reason --undo --key",
    "mirror": "--registry --to --lock --key",
    "prune": "--registry --keep-versions --keep --grace --key --dry-run",
    "gc": "--max-size --keep --dry-run",
}


def commands(group, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def test_python_names():
    functions = (name for name in kernelpkg.__all__ if name.islower())
    assert {name: signature(getattr(kernelpkg, name)) for name in functions} == {
        "get": "(module, *, device=None)",
        "switch": "(module, *, fast, fallback, auto=True)",
        "agree": "(group=None)",
        "serve_flashinfer": "()",
        "tensor_map": "(tensor, box, *, swizzle=0)",
    }
    assert [n for n in kernelpkg.__all__ if not n.islower()] == [
        "KernelpkgError",
        "Module",
        "Switch",
    ]
    assert public(kernelpkg.Module) == [
        "kernels",
        "load",
        "name",
        "path",
        "ready",
        "reason",
        "state",
        "wait",
    ]
    assert signature(kernelpkg.Module.wait) == "(self, timeout=None)"
    assert public(kernelpkg.Switch) == ["is_fast", "reason"]
    assert vars(kernelpkg.KernelpkgError("a", "b")) == {"message": "a", "hint": "b"}


def test_ops():
    ops = pytest.importorskip("kernelpkg.ops")
    assert {name: signature(getattr(ops, name)) for name in ops.__all__} == {
        "top_k": "(x, k, sorted=True)",
        "tune_top_k": "(batch_sizes, *, columns, k, dtype=torch.float32, max_batch_size=None, "
        "device=None, group=None)",
        "sparse_metadata": "(selected, query_offsets, seq_lens, page_table, *, block_size, "
        "page_size=None, group_size=8)",
        "SparseMetadata": "(blocks, masks, counts, kv_lens, group_offsets)",
        "moe_route": "(logits, k, *, scoring='softmax', bias=None, groups=1, top_groups=None, "
        "renormalize=True, scale=1.0)",
        "moe_dispatch": "(x, experts, num_experts)",
        "Dispatched": "(tokens, offsets, slots)",
        "moe_combine": "(y, slots, weights)",
    }


def test_flags():
    found = {
        name: {
            flag
            for p in command.params
            if isinstance(p, click.Option) and not p.hidden
            for flag in p.opts
        }
        for name, command in commands(cli)
    }
    everywhere = ("--json", "-q", "--quiet", "-v", "--verbose")
    assert found == {name: {*flags.split(), *everywhere} for name, flags in FLAGS.items()}


def test_every_help_has_an_example():
    for name, command in commands(cli):
        assert f"kernelpkg {name}" in command.help.partition("Example:")[2], name


def test_usage_errors_exit_2():
    assert "No such command" in run("dowload-kernels", code=2).stderr
    assert "--reason" in run("yank", "a==1", "--registry", "r", code=2).stderr


def test_completion(scale):
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": len(line.split()) - 1}
        output = run(env={"_KERNELPKG_COMPLETE": "bash_complete", **words}, cwd=scale.parent).stdout
        return [item.removeprefix("plain,") for item in output.split()]

    assert complete("kernelpkg dow") == ["download-kernels"]
    assert complete("kernelpkg status s") == ["scale/", "sparse_metadata"]
    assert complete("kernelpkg gc --ma") == ["--max-size"]


def shape(value):
    """A document's keys, with those of each list's first item."""
    if isinstance(value, list):
        return f"[{shape(value[0])}]" if value and isinstance(value[0], dict) else ""
    return " ".join(
        key + (shape(item) if isinstance(item, list) else "") for key, item in value.items()
    )


def test_json_keys(scale, registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELPKG_REGISTRY", "registry")
    (scale / "module.toml").unlink()
    write_module(tmp_path / "data")
    modules = "modules[name version host state origin target digest path download_bytes reason]"
    for command, expected in {
        "init scale/scale.cu -D OFFSET=0": "path manifest",
        "keygen key": "public_key",
        "build scale --publish registry": "cells[name version target cpu state reason compiler "
        "digest path units compiled patches error hint]",
        "pack data/files --name data --version 1": "name version digest parts[arch files bytes]",
        "download-kernels scale": modules,
        "prewarm scale": modules,
        "status scale": modules,
        "explain scale": "modules[name version key host "
        "places[place error candidates[digest target where taken reason]]]",
        "list": "bundles[name versions target kind bytes digest where yanks]",
        "verify": "bundles[name path state reason]",
        "doctor": "findings[topic detail status hint]",
        "toolchain list": "toolchains[compiler version origin path usable state archs libraries]",
        "lock scale -o lock": "bundles[name version target key digest]",
        "diff lock lock": "changes[change name target old new]",
        "mirror --registry registry --to copy": "bundles[name target digest copied]",
        "yank scale==0.1.0 --registry copy --reason x": "name undone version archs reason",
        "prune --registry registry": "bundles freed_bytes waiting_bytes remaining_bytes",
        "gc --max-size 0": "bundles[name path bytes] freed_bytes remaining_bytes",
    }.items():
        assert shape(report(*command.split())) == f"ok {expected}", command
    assert shape(report("status", "nothing", code=1)) == "ok error hint"
    assert report("status", "scale", code=1)["ok"] is False
    assert report("list", "--registry", registry)["bundles"][0]["target"].keys() == {"arch", "cuda"}

    script = (
        "--json",
        "--",
        "sh",
        "-c",
        "mkdir -p $DG_JIT_CACHE_DIR/cache/k; date > $DG_JIT_CACHE_DIR/cache/k/f",
    )
    assert (
        shape(json.loads(run("record", "-o", "out", *script).stdout))
        == "ok status manifests errors"
    )
    assert (
        shape(json.loads(run("run", *script).stdout))
        == "ok status warm caches[name seeded served added moved_to hits differences] modules "
        "unused work[tool verb what seconds caller covered] unseen turned_off"
    )
