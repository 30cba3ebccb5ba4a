import importlib
import re

import pytest
from stock_models import import_nnx


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox", "haiku"])
def test_the_example_learns(framework, capsys):
    if framework == "haiku":
        pytest.importorskip("haiku")
    if framework == "nnx":
        import_nnx()
    importlib.import_module(f"examples.frameworks.train_{framework}").main()
    printed = re.fullmatch(r"last loss (\S+), held-out accuracy (\S+)%\n", capsys.readouterr().out)
    assert float(printed[1]) < 0.5
    assert float(printed[2]) > 85
