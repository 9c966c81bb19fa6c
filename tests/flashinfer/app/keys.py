"""Prints the name, key and arch for each argument "NAME ARCH CUDA", as a farm would see them."""

import json
import sys

from kernelpkg import KernelpkgError
from kernelpkg.model.arch import parse_arch, parse_cuda
from kernelpkg.sources.find import find


def summary(sources):
    return [sources.manifest.name, sources.key, *map(str, sources.manifest.archs)]


def by_name(name, arch, cuda):
    try:
        return summary(find(f"flashinfer/{name}")[0].at(parse_arch(arch), parse_cuda(cuda)).sources)
    except KernelpkgError as error:
        return str(error)


if __name__ == "__main__":
    print(json.dumps({question: by_name(*question.split()) for question in sys.argv[1:]}))
