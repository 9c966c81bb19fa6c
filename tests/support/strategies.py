"""Generators of valid values, for property tests and as seeds for fuzzing."""

import functools

from hypothesis import strategies as st

from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.bundle import File, Kernel, seal
from kernelpkg.model.host import Target
from kernelpkg.model.identity import Absent, Inputs
from kernelpkg.model.index import Blob, Index, Listing
from kernelpkg.model.lockfile import Pin
from kernelpkg.model.manifest import KINDS, Manifest
from kernelpkg.model.signature import DTYPES, TYPE_CODES, Param, elements
from kernelpkg.model.yank import Withdrawn, Yank


def tuples(elements, most=3, least=0):
    return st.lists(elements, min_size=least, max_size=most, unique_by=repr).map(tuple)


def tables(keys, values, least=0):
    return st.dictionaries(keys, values, min_size=least, max_size=3)


gpus = st.builds(Arch, st.integers(7, 13), st.integers(0, 9), st.just(""))
archs = st.one_of(
    gpus,
    st.builds(Arch, st.integers(9, 13), st.integers(0, 9), st.just("a")),
    st.builds(Arch, st.integers(10, 13), st.integers(0, 9), st.just("f")),
)
cudas = st.builds(Cuda, st.integers(11, 14), st.integers(0, 9))
targets = st.builds(Target, st.none() | archs, st.none() | cudas)
words = st.text("abcxyz_", min_size=1, max_size=6)
names = st.lists(words, min_size=1, max_size=2).map("/".join)
versions = st.sampled_from(["1", "1.0", "1.10", "0.7.2.post1", "1.0+patched"])
digests = st.binary(min_size=32, max_size=32).map(bytes.hex)
sizes = st.integers(0, 1 << 30)
alignments = st.sampled_from([0, 0, 0, 16, 128])


def structs_of(fields):
    named = st.lists(fields, min_size=1, max_size=3, unique_by=lambda field: field.name).map(tuple)
    arrays = st.builds(elements, fields, st.integers(1, 3))
    return st.builds(Param, words, st.just("struct"), st.just(""), named | arrays, alignments)


plain = st.tuples(words, st.sampled_from(list(TYPE_CODES)))
pointers = st.tuples(words, st.just("ptr"), st.sampled_from(list(DTYPES)))
leaves = st.builds(lambda p, n: Param(*p, alignment=n), plain | pointers, alignments)
params = leaves | structs_of(leaves | structs_of(leaves))
signatures = tuples(params)
requirements = tables(words, versions)

manifests = st.builds(
    functools.partial(Manifest),  # leaves the other fields at their defaults
    name=names,
    version=versions,
    sources=tuples(words.map("{}.cu".format), least=1),
    include_dirs=tuples(names),
    flags=tuples(st.text('ab =,"é', max_size=5).map("-DX={}!".format)),
    patches=tuples(words),
    archs=tuples(archs),
    cuda=tuples(cudas),
    kernels=tables(words, signatures, least=1),
)


@st.composite
def bundles(draw):
    files = draw(tables(names, st.builds(File, digests, sizes, st.none() | archs), least=1))
    absent = st.builds(Absent, tuples(names), tuples(names))
    return seal(
        draw(names),
        {"kind": draw(st.sampled_from(KINDS)), "sources": draw(tables(names, digests))},
        draw(targets),
        files,
        inputs=Inputs(draw(tables(names, digests)), draw(tuples(absent))),
        requires=draw(requirements),
        kernels=draw(tables(words, st.builds(Kernel, st.sampled_from(sorted(files)), signatures))),
    )


blobs = st.builds(Blob, digests, sizes, sizes, st.integers(1, 9), st.none() | archs)
listings = st.builds(
    Listing,
    digest=digests,
    versions=tuples(versions, least=1),
    key=digests,
    sources_id=digests,
    kind=st.sampled_from(KINDS),
    target=targets,
    requires=requirements,
    record=blobs,
    blobs=tuples(blobs),
)
withdrawn = st.builds(Withdrawn, digests, tables(names, digests))
yanks = st.builds(
    Yank, versions, tuples(archs), st.text(max_size=20), tuples(withdrawn, 1), st.just("")
)
indexes = st.builds(Index, names, sizes, tuples(listings, 2), tuples(yanks, 2), st.just(()))
pins = st.builds(Pin, names, versions, targets, digests, digests)
