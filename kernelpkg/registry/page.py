"""A registry's web page: modules against archs and CUDA versions. Every value is escaped."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from kernelpkg.model.host import Target
from kernelpkg.model.index import Index, Listing
from kernelpkg.model.sizes import format_size
from kernelpkg.model.yank import Yank

_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>kernelpkg registry</title>
<style>
:root { color-scheme: light dark; --line: #8884; --bad: #d33 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 2rem 0 .3rem; overflow-wrap: anywhere }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100% }
th, td { border-top: 1px solid var(--line); padding: .35rem 1rem .35rem 0; text-align: left;
  vertical-align: top; white-space: nowrap }
td:last-child { white-space: normal; min-width: 20rem; width: 100% }
small { font-weight: normal; opacity: .7 }
code { user-select: all; overflow-wrap: anywhere; font-size: .85rem }
s, .yank { color: var(--bad); margin: 0; overflow-wrap: anywhere }
</style>
<h1>kernelpkg registry</h1>
<p>Sizes are those of the download. Click a command to select it.</p>
<!-- modules -->
<script>
const here = new URL(".", location.href.replace(/^(\\w+:\\/\\/)[^\\/]*@/, "$1"));
for (const place of document.querySelectorAll("var"))
  place.replaceWith("'" + here.href.replaceAll("'", "%27") + "'");
</script>
</html>
"""


def render_page(indexes: Iterable[Index]) -> str:
    return _TEMPLATE.replace("<!-- modules -->", "\n".join(map(_module, indexes)))


def _module(index: Index) -> str:
    targets = sorted(
        {listing.target for listing in index.bundles}, key=lambda t: (t.arch or (), t.cuda or ())
    )
    headings = "".join(
        f"<th>{arch or 'any GPU'}" + (f"<br><small>CUDA {cuda}</small>" if cuda else "")
        for arch, cuda in targets
    )
    yanked = index.yanks_by_sources()
    rows = "\n".join(
        _row(index.name, version, listings, yanked, targets)
        for version, listings in reversed(index.by_version().items())
    )
    return (
        f"<section><h2>{escape(index.name)}</h2>\n"
        f"<table><tr><th>version{headings}<th>\n{rows}</table></section>"
    )


def _row(
    name: str,
    version: str,
    listings: Sequence[Listing],
    yanked: Mapping[str, Sequence[Yank]],
    targets: Sequence[Target],
) -> str:
    yanks = list({str(y): y for item in listings for y in yanked[item.sources_id]}.values())
    cells = "".join(
        "<td>" + "<br>".join(_size(item, yanks) for item in listings if item.target == target)
        for target in targets
    )
    notes = "".join(f'<p class="yank">{escape(str(yank))}</p>' for yank in yanks)
    command = escape(f"kernelpkg download-kernels {shlex.quote(f'{name}=={version}')}")
    return (
        f"<tr><th>{escape(version)}{cells}"
        f"<td>{notes}<code>{command} --registry <var>REGISTRY</var></code>"
    )


def _size(listing: Listing, yanks: Sequence[Yank]) -> str:
    size = format_size(listing.size)
    return f"<s>{size}</s>" if any(yank.covers(listing.target.arch) for yank in yanks) else size
