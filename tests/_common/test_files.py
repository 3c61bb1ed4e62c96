import os

import pytest

from lightning_rec._common.files import replacing


def write_folder(path, text):
    (path / "inner").mkdir(parents=True)
    (path / "inner" / "file").write_text(text)


def test_a_file_is_replaced_only_when_the_block_ends(tmp_path):
    path = tmp_path / "new" / ("x" * 255)
    for text in ("old", "new"):
        with replacing(path) as partial:
            partial.write_text(text)
            assert not path.exists() or path.read_text() == "old"
        assert path.read_text() == text
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("write", [write_folder, lambda path, text: path.write_text(text), lambda *_: None])
def test_an_error_leaves_the_old_file_and_nothing_else(tmp_path, write):
    def fail():
        with replacing(path) as partial:
            write(partial, "new")
            raise ArithmeticError

    (path := tmp_path / "x").write_text("old")
    with pytest.raises(ArithmeticError):
        fail()
    assert (os.listdir(tmp_path), path.read_text()) == (["x"], "old")


def test_the_first_of_two_writers_of_a_folder_wins(tmp_path):
    def race():
        with replacing(tmp_path / "x") as slow, replacing(tmp_path / "x") as quick:
            write_folder(slow, "slow")
            write_folder(quick, "quick")

    with pytest.raises(FileExistsError):
        race()
    assert (os.listdir(tmp_path), (tmp_path / "x/inner/file").read_text()) == (["x"], "quick")
