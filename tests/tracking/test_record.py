"""The source code version that a run records."""

import subprocess

from halo_rf.tracking.record import read_source_state


def test_source_state_returns_commit_and_applicable_diff(tmp_path):
    def run_git(*arguments):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    checkout_package, installed_package = tmp_path / "halo_rf", tmp_path / "venv" / "halo_rf"
    for directory in checkout_package, installed_package:
        directory.mkdir(parents=True)
        (directory / "__init__.py").write_text("a = 1\n")
    run_git("init", "-q")
    run_git("add", "halo_rf")
    run_git("commit", "-qm", "First")
    assert read_source_state(checkout_package) == (run_git("rev-parse", "HEAD"), b"")
    assert read_source_state(installed_package) == ("", b"")
    (installed_package / "built_from.txt").write_text("abc\n")
    assert read_source_state(installed_package) == ("abc", b"")

    (checkout_package / "__init__.py").write_text("a = 2\n")
    (checkout_package / "new.py").write_text("b = 3\n")
    (tmp_path / "code.diff").write_bytes(read_source_state(checkout_package)[1])
    run_git("checkout", "--", "halo_rf")
    (checkout_package / "new.py").unlink()
    run_git("apply", "code.diff")
    contents = [path.read_text() for path in sorted(checkout_package.iterdir())]
    assert contents == ["a = 2\n", "b = 3\n"]
