"""Writing where the user points."""

import pytest

from common.console import UserError
from common.files import replacing, writing


def write(path, text, command="gqa"):
    with writing([path], command) as (file,):
        file.write(text)


def test_a_second_command_on_one_output_is_refused(tmp_path):
    with writing([tmp_path / "x"], "gqa") as (file,):
        file.write("first")
        with pytest.raises(UserError, match="another command is writing it"):
            write(tmp_path / "x", "second")
    assert (tmp_path / "x").read_text() == "first"


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    with replacing(tmp_path / "x") as first:
        first.write("long and first")
        with replacing(tmp_path / "x") as second:
            second.write("second")
    assert (tmp_path / "x").read_text() == "long and first"


def test_another_commands_output_and_an_edit_during_the_work_are_kept(tmp_path):
    write(path := tmp_path / "x", "ours")
    with pytest.raises(UserError, match="will not replace it"):
        write(path, "other", command="vsr")
    with pytest.raises(UserError, match="will not replace it"), writing([path], "gqa"):
        path.write_text("edited meanwhile")
    assert path.read_text() == "edited meanwhile"


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "large-disk")
    write(tmp_path / "link", "old")
    write(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "large-disk").read_text() == "new"
