import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp as jm
from jaxmdp.cli import main
from tests.test_files import CLEAN


@pytest.mark.core
@pytest.mark.usefixtures("float32")
def test_demo_reports_the_device_the_time_and_the_worst_bound(capsys):
    main(["demo"])
    report = dict(re.findall(r"^(.*?): +(\S+)", capsys.readouterr().out, re.MULTILINE))
    assert report["Device"]
    assert float(report["Values and gradients"]) > 0
    assert report["Converged"] == "4,096"
    assert 0 < float(report["Worst error bound"]) <= 1e-7
    assert float(report["Sum of dV(0)/dR"]) == pytest.approx(100)


def test_no_command_is_an_error():
    with pytest.raises(SystemExit, match="2"):
        main([])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.csv").write_text(CLEAN)
    return tmp_path


@pytest.mark.usefixtures("float32")
def test_solve_prints_and_writes_float64(folder, capsys):
    main(["solve", "model.csv", "--discount", "0.95", "--tol", "1e-12", "--output", "answer.csv"])
    assert re.search(r"Values: +-20 to -8.571428571\n", capsys.readouterr().out)
    table = np.genfromtxt(folder / "answer.csv", delimiter=",", names=True)
    assert table.dtype.names == ("state", "value", "action")
    assert_allclose(table.tolist(), [(0, -60 / 7, 0), (1, -20, 0)], rtol=0, atol=1e-12)


@pytest.mark.usefixtures("float32")
def test_solve_a_saved_float32_batch(folder):
    jm.save("batch.npz", jm.MRP([[1]], [0.1], [0.5, 0.9]))
    main(["solve", "batch.npz", "-o", "answer.csv"])
    table = np.genfromtxt(folder / "answer.csv", delimiter=",", names=True)
    assert table.dtype.names == ("member", "state", "value")
    assert_allclose(table["value"], [0.2, 1], rtol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.csv", "holds no discount"),
        ("missing.csv --discount 0.9", "No such file"),
        ("model.csv --discount high", "invalid float"),
        ("model.csv --discount 1.5", r"must be in \[0, 1\]"),
        ("model.csv --discount 0.95 --tol 1e-30", "Raise tol"),
        ("model.csv --discount 0.9 -o model.csv", "would overwrite"),
        ("model.csv --discount 0.9 -o nowhere/answer.csv", "folder does not exist"),
    ],
)
def test_error_is_one_line(folder, capsys, arguments, message):
    with pytest.raises(SystemExit, match=r"[12]"):
        main(["solve", *arguments.split()])
    assert re.fullmatch(f"jaxmdp.*: error: .*{message}.*\n", capsys.readouterr().err)
    assert (folder / "model.csv").read_text() == CLEAN
