"""Real `files` modules, which need no compiler, for tests of everything but the compiler."""

import random
from pathlib import Path

from build_farm.publish import Publisher
from kernelpkg.model.arch import parse_arch
from kernelpkg.model.bundle import File, seal
from kernelpkg.model.host import Target
from kernelpkg.settings import load_settings
from kernelpkg.sources.local import load_sources


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def write_module(folder, name="data", version="1.0", files=None, extra=""):
    folder = Path(folder)
    for path, content in (files or {"a.bin": noise(3000), "sub/b.txt": b"b"}).items():
        (folder / "files" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "files" / path).write_bytes(content)
    (folder / "module.toml").write_text(
        f'name = "{name}"\nversion = "{version}"\nkind = "files"\nsources = ["files"]\n{extra}'
    )
    return folder


def publish(folder, registry, arch=None, keys=()):
    """Publish in this process, which is several times quicker than running the command."""
    sources = load_sources(folder / "module.toml")
    files = {
        path: File(digest, (folder / "files" / path).stat().st_size)
        for path, digest in sources.digests.items()
    }
    target = Target(arch and parse_arch(arch))
    bundle = seal(sources.manifest.name, sources.recipe, target, files)
    settings = load_settings(cache=f"{folder}.cache")  # leaves the client's cache untouched
    publisher = Publisher(str(registry), settings, list(map(str, keys)))
    listing = publisher.publish(folder / "files", bundle, sources.manifest.version)
    publisher.finish()
    return listing


def entries(cache):
    return sorted(Path(cache).glob("bundles/*/*/*"))


def flip_bit(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def snapshot(folder):
    """Every file below a folder, with its content."""
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
