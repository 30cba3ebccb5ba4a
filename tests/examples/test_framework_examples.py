import importlib
import re

import pytest


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox", "haiku"])
def test_the_example_learns(framework, capsys):
    if framework == "haiku":
        pytest.importorskip("haiku")
    importlib.import_module(f"examples.frameworks.train_{framework}").main()
    printed = re.fullmatch(r"last loss (\S+), held-out accuracy (\S+)%\n", capsys.readouterr().out)
    print(printed[0])
    assert float(printed[1]) < 0.5
    assert float(printed[2]) > 85
