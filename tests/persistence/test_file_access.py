"""`save` keeps the owner, group and permissions of the file that it replaces."""

import os
import stat
import sys

import pytest

import knn_fast

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file groups")

MODEL = knn_fast.NearestNeighbors().fit([[0], [1]])


@pytest.fixture
def shared_path(tmp_path):
    """A model file that only its owner and a group other than the default one can read."""
    path = tmp_path / "model.knn"
    MODEL.save(path)
    other_groups = {1234} if os.geteuid() == 0 else set(os.getgroups()) - {path.stat().st_gid}
    if not other_groups:
        pytest.skip("the user has only one group")
    os.chown(path, 1234 if os.geteuid() == 0 else -1, other_groups.pop())
    path.chmod(0o640)
    return path


def test_save_keeps_owner_group_and_mode(shared_path):
    expected = shared_path.stat()
    MODEL.save(shared_path)
    actual = shared_path.stat()
    assert (actual.st_uid, actual.st_gid, actual.st_mode) == (expected.st_uid, expected.st_gid, expected.st_mode)


def test_group_permissions_do_not_pass_to_another_group(shared_path, monkeypatch):
    def deny_chown(path, uid, gid):
        raise PermissionError(path)

    monkeypatch.setattr(os, "chown", deny_chown)
    MODEL.save(shared_path)
    assert stat.S_IMODE(shared_path.stat().st_mode) == 0o600
