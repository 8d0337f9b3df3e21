"""A clone works as Git makes it on Windows, and so do the README's commands."""

import os
import shutil
import subprocess
import sys

import pytest

from .sources import ROOT

needs_git = pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="not a clone")


def output_of(*command, **options):
    options = {"cwd": ROOT, "capture_output": True, "encoding": "utf-8", "timeout": 300, **options}
    return subprocess.run(command, check=True, **options).stdout


def check_out(folder, *, autocrlf):
    settings = "-c", f"core.autocrlf={autocrlf}", "-c", "core.symlinks=false"
    output_of("git", *settings, "checkout-index", "--all", f"--prefix={folder.as_posix()}/")
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@needs_git
def test_autocrlf_changes_no_file(tmp_path):
    plain, converted = (check_out(tmp_path / value, autocrlf=value) for value in ("false", "true"))
    assert len(plain) > 100 and [name for name in plain if plain[name] != converted[name]] == []


@needs_git
@pytest.mark.long
def test_a_clone_without_symbolic_links_imports(tmp_path):
    check_out(tmp_path, autocrlf="true")
    assert (tmp_path / "riemopt/manifolds").is_file() and (tmp_path / "riemopt/samplers").is_file()
    script = "import riemopt; print(riemopt.manifolds.__file__); print(riemopt.samplers.__file__)"
    found = output_of(sys.executable, "-c", script, cwd=tmp_path).splitlines()
    assert len(found) == 2
    for path, name in zip(found, ("manifolds", "samplers"), strict=True):
        assert os.path.samefile(path, tmp_path / name / "__init__.py")


@pytest.mark.skipif(not shutil.which("make"), reason="there is no make")
@pytest.mark.parametrize("target", ["demo", "test"])
def test_make_finds_a_windows_environment_and_the_readme_does_without_it(target):
    lines = output_of("make", "--dry-run", "--always-make", "OS=Windows_NT", target).splitlines()
    commands = [line.removeprefix(".venv/Scripts/") for line in lines if line.startswith(".venv")]
    work = [command for command in commands if " pip " not in command]
    assert work and all(command.startswith("python ") for command in commands)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [command for command in work if command not in readme] == []


@pytest.mark.skipif(sys.platform != "linux", reason="qemu emulates single programs only on Linux")
@pytest.mark.parametrize("lacking", ["qemu-aarch64", "micromamba"])
def test_the_script_for_arm_names_a_missing_program_and_installs_nothing(lacking, tmp_path):
    for name in ("cat", "dirname", "grep", "realpath", "tr"):
        (tmp_path / name).symlink_to(shutil.which(name))
    for name in {"qemu-aarch64", "micromamba"} - {lacking}:
        (tmp_path / name).symlink_to(shutil.which("false"))
    environment = {"PATH": str(tmp_path), "PYTHON": sys.executable, "ARM_FOLDER": str(tmp_path / "arm")}
    with pytest.raises(subprocess.CalledProcessError) as failure:
        output_of(shutil.which("bash"), ".ci/arm", env=os.environ | environment)
    assert failure.value.stderr.startswith(f"The tests for ARM need {lacking},")
    assert not (tmp_path / "arm").exists()
