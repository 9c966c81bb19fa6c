"""Each format reads back what it wrote, and a damaged one raises only our own errors."""

import json
import tomllib
from contextlib import suppress

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from kernelpkg.errors import FormatError, InputError
from kernelpkg.model import codec, limits
from kernelpkg.model.bundle import File, parse_bundle, seal
from kernelpkg.model.host import Target
from kernelpkg.model.identity import recipe_differences, recipe_of
from kernelpkg.model.lockfile import format_lock, parse_lock
from kernelpkg.model.manifest import parse_manifest
from kernelpkg.model.user_toml import parse_toml
from kernelpkg.registry.trust import open_envelope, sign
from tests.support import strategies


def read_manifest(data):
    return parse_manifest(parse_toml(data))


@given(strategies.manifests)
def test_manifest_round_trip(manifest):
    assert read_manifest(tomli_w.dumps(manifest.to_table()).encode()) == manifest


@given(strategies.bundles())
def test_bundle_round_trip(bundle):
    fields = {name: getattr(bundle, name) for name in ("inputs", "requires", "kernels")}
    assert parse_bundle(bundle.record, bundle.digest) == bundle
    assert seal(bundle.name, bundle.recipe, bundle.target, bundle.files, **fields) == bundle


@given(strategies.indexes)
def test_index_round_trip(index):
    assert open_envelope(sign(index, []), index.name).index == index


@given(st.lists(strategies.pins, min_size=1, max_size=4))
def test_lock_round_trip_in_a_stable_order(pins):
    assert set(parse_lock(format_lock(pins))) == set(pins)
    assert format_lock(reversed(pins)) == format_lock(pins)


@given(strategies.manifests, strategies.manifests)
def test_a_key_follows_meaning_and_nothing_else(one, other):
    def recipe(manifest):
        named = manifest.sources + manifest.patches
        return recipe_of(manifest, {ref: codec.digest_of(ref) for ref in named})

    relabelled = one._replace(
        version=other.version, archs=other.archs, cuda=other.cuda, sources=one.sources[::-1]
    )
    assert codec.digest_of(recipe(relabelled)) == codec.digest_of(recipe(one))
    for field in ("flags", "include_dirs", "patches", "kernels"):
        changed = one._replace(**{field: getattr(other, field)})
        same_key = codec.digest_of(recipe(changed)) == codec.digest_of(recipe(one))
        assert same_key == (changed == one)
        assert same_key or field in recipe_differences(recipe(one), recipe(changed))[0]


JUNK = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | strategies.digests,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(strategies.words, inner, max_size=2)
    ),
    max_leaves=3,
)
FORMATS = {
    "bundle": (strategies.bundles().map(lambda bundle: bundle.record), parse_bundle),
    "index": (
        strategies.indexes.map(lambda index: sign(index._replace(name="m"), [])),
        lambda data: open_envelope(data, "m"),
    ),
    "lock": (st.lists(strategies.pins, min_size=1, max_size=2).map(format_lock), parse_lock),
    "manifest": (
        strategies.manifests.map(lambda manifest: tomli_w.dumps(manifest.to_table()).encode()),
        read_manifest,
    ),
}


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("name", FORMATS)
@given(data=st.data())
def test_fuzzed_files_raise_only_our_errors(name, data):
    valid, parse = FORMATS[name]
    whole = data.draw(valid)
    assert parse(whole) is not None

    cut = data.draw(st.integers(0, len(whole)))
    spliced = (
        whole[:cut] + data.draw(st.binary(max_size=4)) + whole[cut + data.draw(st.integers(0, 9)) :]
    )

    is_json = whole.startswith(b"{")
    document = json.loads(whole) if is_json else tomllib.loads(whole.decode())
    spots = list(places(document))
    parent, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    if data.draw(st.booleans()):
        parent[key] = data.draw(JUNK)
    else:
        del parent[key]
    reshaped = (json.dumps if is_json else tomli_w.dumps)(document).encode()

    for damaged in (spliced, reshaped):
        with suppress(InputError if name == "manifest" else FormatError):
            parse(damaged)


@pytest.mark.parametrize("name", ["bundle", "index", "lock"])
def test_deep_nesting_is_an_error_of_ours(name):
    with pytest.raises(FormatError, match="malformed"):
        FORMATS[name][1]((b"a = " if name == "lock" else b"") + b"[" * 100_000)


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(FormatError, match=r"(?s)has format 2.*upgrade kernelpkg"):
        parse_lock(b"format = 2")


@pytest.mark.parametrize("path", ["../x", "/etc/x", "a/../../x", "a//b", "", "a\0", "bundle.json"])
def test_a_record_cannot_name_a_file_outside_its_folder(path):
    with pytest.raises(FormatError):
        seal("m", {"kind": "files"}, Target(), {path: File("0" * 64, 1)})


def test_a_record_past_a_limit_is_refused(monkeypatch):
    huge = File("0" * 64, limits.BUNDLE_BYTES)
    with pytest.raises(FormatError, match="limit of 64 GiB"):
        seal("m", {"kind": "files"}, Target(), {"a": huge, "b": huge})
    monkeypatch.setattr(limits, "BUNDLE_FILES", 2)
    with pytest.raises(FormatError, match="limit of 2 files"):
        seal("m", {"kind": "files"}, Target(), dict.fromkeys("abc", File("0" * 64, 1)))
