"""What `make demo` installs for the GPUs that it finds."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

OLD_CUDNN = "nvidia-cudnn-cu12<9.11"


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("driver", "capabilities", "flags", "wanted"),
    [
        ("580.65", "7.0", [], [".[examples,cuda12]", OLD_CUDNN]),
        ("580.65", "9.0 7.0", [], [".[examples,cuda12]", OLD_CUDNN]),
        ("580.65", "7.0", ["CUDA="], [".[examples]"]),
        ("550.54", "7.5", [], [".[examples,cuda12]"]),
        ("580.65", "10.0", [], [".[examples,cuda13]"]),
        ("470.82", "7.0", [], [".[examples]"]),
        ("", "", [], [".[examples]"]),
    ],
)
def test_the_requirements(tmp_path, driver, capabilities, flags, wanted):
    smi = tmp_path / "nvidia-smi"
    smi.write_text(
        f'#!/bin/sh\ncase "$1" in *driver*) first="{driver}, ";; esac\n'
        f'for gpu in {capabilities}; do echo "$first$gpu"; done\n'
    )
    smi.chmod(0o755)
    command = ["make", "--dry-run", "demo", f"VENV={tmp_path}/venv", *flags]
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    text = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=path, text=True)
    assert shlex.split(text.partition("--editable")[2].splitlines()[0]) == wanted
