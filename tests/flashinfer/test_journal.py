import pytest

from kernelpkg.errors import InputError
from kernelpkg.runtime import journal
from kernelpkg.settings import load_settings
from kernelpkg.sources.local import load_sources


@pytest.mark.parametrize("edit", ['patches = ["my.patch"]\n{}', '{}\npatches = ["my.patch"]'])
def test_a_recording_replaces_only_an_untouched_recording(scale, tmp_path, edit):
    work, out = tmp_path / "journal", tmp_path / "out"
    settings = load_settings(journal.environment(work, record=True))
    journal.keep_manifest(settings, load_sources(scale / "module.toml"))
    for _ in range(2):
        (manifest,) = journal.write_manifests(work, out).values()

    manifest.write_text(edit.format(manifest.read_text()))
    (out / "scale" / "my.patch").write_text("mine")
    with pytest.raises(InputError, match="is in the way"):
        journal.write_manifests(work, out)
    assert (out / "scale" / "my.patch").read_text() == "mine"
