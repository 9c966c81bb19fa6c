"""What the hook costs a Python that does not use FlashInfer, and how it reaches one that does."""

import pytest

from kernelpkg.runtime import journal
from tests.support.program import REPO, finish, python, start

STARTUP = REPO / "kernelpkg" / "startup"
OURS = "import sys; print(*sorted(m for m in sys.modules if 'kernelpkg' in m or 'flashinfer' in m))"


def with_the_pth(script, **variables):
    """In a Python that has kernelpkg and its .pth file, and none of kernelpkg's dependencies."""
    prelude = f"import site, sys; sys.path.append({str(REPO)!r}); "
    prelude += f"site.addpackage({str(STARTUP)!r}, 'kernelpkg.pth', None)\n"
    return finish(start("-I", "-S", "-c", prelude + script, env=variables))


@pytest.mark.parametrize(("value", "imported"), [(None, ""), ("", ""), ("1", "_kernelpkg_startup")])
def test_the_pth_imports_next_to_nothing(value, imported):
    assert with_the_pth(OURS, KERNELPKG_FLASHINFER=value).stdout.strip() == imported


def test_importing_kernelpkg_imports_neither_flashinfer_nor_the_hook():
    imported = python(f"import kernelpkg; {OURS}").stdout.split()
    assert [name for name in imported if "flashinfer" in name] == ["kernelpkg.adapters.flashinfer"]


@pytest.mark.parametrize(("value", "warns"), [("0", False), ("Off", False), (" true", True)])
def test_a_python_that_cannot_import_kernelpkg_says_so_and_goes_on(value, warns, tmp_path):
    (tmp_path / "flashinfer.py").write_text("print('imported')")
    script = f"import sys; sys.path.append({str(tmp_path)!r}); import flashinfer"
    result = with_the_pth(script, KERNELPKG_FLASHINFER=value, KERNELPKG_JOURNAL=tmp_path)
    assert result.stdout == "imported\n"
    assert ("cannot serve FlashInfer" in result.stderr) == warns
    assert [event.outcome for event in journal.read(tmp_path)] == ["not covered"] * warns


def test_children_are_reached_with_no_pth_and_keep_their_own_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script = "import site, sys; site.execsitecustomize(); print(type(sys.meta_path[0]).__module__)"
    result = finish(start("-S", "-c", script, env=journal.hook_environment()))
    assert result.stdout.split() == ["theirs", "_kernelpkg_startup"]
