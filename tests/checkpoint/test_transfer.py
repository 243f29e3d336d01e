"""Downloads on a hub that cuts bodies, fails for a moment and squashes its history."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import hf_xet
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from tests.checkpoint.expect import assert_refused, shards
from tests.checkpoint.fake_hub import MODEL
from tests.checkpoint.gguf.writer import write_gguf
from xrun.checkpoint import open_checkpoint
from xrun.checkpoint.transfer import RemoteFile
from xrun.errors import ModelError


@pytest.fixture(params=["safetensors", "gguf"])
def release(request, served_hub, tiny):
    """The model's name, and its weights on the hub."""
    if request.param == "safetensors":
        return MODEL, shards(served_hub.folder)
    shutil.rmtree(served_hub.folder)
    served_hub.folder.mkdir()
    return f"{MODEL}:F32", [write_gguf(tiny("llama"), served_hub.folder / "m-F32.gguf")]


def partial_files():
    return list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


def assert_cached(checkpoint, files):
    """The hub's own client finds each file, whole, under the branch."""
    for file in files:
        path = Path(hf_hub_download(MODEL, file.name, local_files_only=True))
        assert (path.parent, path.is_symlink()) == (checkpoint.folder, True)
        assert path.read_bytes() == file.read_bytes()
    assert (partial_files(), scan_cache_dir(constants.HF_HUB_CACHE).warnings) == ([], [])


def fetched(name, revision=None):
    checkpoint = open_checkpoint(name, revision)
    checkpoint.fetch_weights()
    return checkpoint


def interrupt(name):
    """Ctrl-C, once the first bytes are here. Gives the file that stays."""

    def advance(amount):
        if amount:
            raise KeyboardInterrupt

    @contextmanager
    def progress(label, total, unit):
        yield advance

    with pytest.raises(KeyboardInterrupt):
        open_checkpoint(name).fetch_weights(progress)
    (partial,) = partial_files()
    return partial


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_resumes_after_ctrl_c(served_hub, release, monkeypatch, ranges):
    (name, files), served_hub.ranges = release, ranges
    held = interrupt(name).stat().st_size
    assert 0 < held < files[0].stat().st_size
    served_hub.downloads.clear()
    room = sum(file.stat().st_size for file in files) - held
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=room))
    assert_cached(fetched(name), files)
    assert served_hub.resumed == [(files[0].name, held)]
    assert served_hub.downloads == [file.name for file in files[1:]]


def test_bodies_that_are_cut_go_on_where_they_ended(served_hub, release):
    (name, files), served_hub.cut = release, 90_000
    assert_cached(fetched(name), files)
    starts = [(x.name, at) for x in files for at in range(90_000, x.stat().st_size, 90_000)]
    assert served_hub.resumed == starts


def test_a_hub_that_sends_nothing_more_is_given_up_and_the_part_kept(served_hub, release):
    name = release[0]
    held, checkpoint = interrupt(name).stat().st_size, open_checkpoint(name)
    served_hub.cut = 0
    with pytest.raises(ModelError, match="try again"):
        checkpoint.fetch_weights()
    assert [each.stat().st_size for each in partial_files()] == [held]


@pytest.mark.parametrize("damage", ["a byte", "too long"])
def test_a_damaged_part_is_fetched_again(served_hub, release, damage):
    name, files = release
    partial = interrupt(name)
    if damage == "too long":
        os.truncate(partial, files[0].stat().st_size + 1)
    else:
        partial.write_bytes(b"?" + partial.read_bytes()[1:])
    assert_cached(fetched(name), files)


def test_a_file_that_arrives_damaged_never_enters_the_cache(served_hub):
    checkpoint, file = open_checkpoint(MODEL), shards(served_hub.folder)[0]
    remote = RemoteFile(MODEL, file.name, served_hub.commit)
    assert remote.missing == file.stat().st_size
    file.write_bytes(file.read_bytes()[:-4] + b"????")
    with pytest.raises(ModelError, match="arrived damaged"):
        remote.download(lambda amount: None)
    assert (partial_files(), (checkpoint.folder / file.name).exists()) == ([], False)


def test_a_file_in_xet_resumes_there(served_hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    files = shards(served_hub.folder)
    held = interrupt(MODEL).read_bytes()
    served_hub.xet_store = f"local://{tmp_path / 'store'}"
    # The store's copy differs in the part that is held, so the checksum fails if that is fetched.
    contents = [file.read_bytes() for file in files]
    contents[0] = bytes(len(held)) + contents[0][len(held) :]
    with hf_xet.XetSession().new_upload_commit(endpoint=served_hub.xet_store) as commit:
        uploads = list(map(commit.start_upload_bytes, contents))
    served_hub.xet = {x.name: y.result().xet_info.hash for x, y in zip(files, uploads, strict=True)}
    served_hub.downloads.clear()
    assert_cached(fetched(MODEL), files)
    assert (served_hub.downloads, served_hub.resumed) == ([], [])
    shutil.rmtree(Path(constants.HF_HUB_CACHE, "models--owner--model", "blobs"))
    assert interrupt(MODEL).stat().st_size  # Ctrl-C keeps what Xet has brought, too.


@pytest.mark.parametrize("status", [429, 503])
def test_every_request_may_fail_once(served_hub, release, status):
    (name, files), served_hub.first_failure = release, status
    assert_cached(fetched(name), files)


@pytest.mark.parametrize("revision", [None, "main"])
def test_a_squashed_commit_is_resolved_again(served_hub, release, revision):
    name, files = release
    held = interrupt(name).stat().st_size
    served_hub.squash()
    served_hub.first_failure = 503
    assert_cached(checkpoint := fetched(name, revision), files)
    assert (checkpoint.folder.name, served_hub.resumed) == (
        served_hub.commit,
        [(files[0].name, held)],
    )


def test_a_commit_that_the_user_named_is_not_replaced(served_hub, release):
    old = open_checkpoint(release[0]).folder.name
    served_hub.squash()
    assert_refused(release[0], f"no revision '{old}'", revision=old)


def test_a_squash_between_the_plan_and_the_download(served_hub, release):
    name, files = release
    checkpoint = open_checkpoint(name)
    served_hub.squash()
    checkpoint.fetch_weights()
    assert_cached(checkpoint, files)
    assert open_checkpoint(str(checkpoint.path)).sample_digest() == checkpoint.sample_digest()


def test_other_weights_after_the_plan_need_a_new_plan(served_hub, release):
    name, files = release
    checkpoint = open_checkpoint(name)
    served_hub.squash()
    files[0].write_bytes(files[0].read_bytes()[:-4] + b"????")
    with pytest.raises(ModelError, match="was replaced on the hub"):
        checkpoint.fetch_weights()
    assert_cached(fetched(name), files)
