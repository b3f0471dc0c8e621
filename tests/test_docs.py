"""The examples in the manual run, and give the documented results."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

from tests.fixtures import ROOT


def read_code_blocks(page_name):
    """Returns the language and the source of each fenced block in docs/`page_name`."""
    text = (ROOT / "docs" / page_name).read_text(encoding="utf-8")
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def run_shell_block(source):
    """Returns the standard output of `source`, in which `python` is the current interpreter."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PATH": search_path, "PYTHONPATH": python_path}
    process = subprocess.run(["sh", "-ec", source], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def mask_decimals(text):
    """Removes whitespace and decimal numbers, whose last digits depend on the hardware."""
    return re.sub(r"\d+\.\d+(e-\d+)?|\s", "", text)


def test_tutorial_examples_certify_and_deploy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, output = {}, ""
    for language, source in read_code_blocks("tutorial.md"):
        if language == "python":
            exec(source, namespace)
        elif language == "sh":
            output = run_shell_block(source)
        else:
            assert mask_decimals(source) in mask_decimals(output), output

    certificate, release = (
        json.loads(Path(name, "result.json").read_bytes()) for name in ("certificate", "release")
    )
    lower_bounds = [row["lower"] for row in certificate["certificates"]]
    exact_values = norm.cdf((1 - np.array([0, 0.25, 0.5])) / 0.5)
    np.testing.assert_allclose(lower_bounds, [0.923, 0.880, 0.788], atol=0.005)
    np.testing.assert_array_less(lower_bounds, exact_values)
    assert certificate["functions"] == "tabular" and release["requirement"]["met"]
    # The tolerance is 5 standard errors of 2,000 unseeded actions.
    assert namespace["mean_reward"] == pytest.approx(exact_values[1], abs=0.03)


def test_python_examples_run():
    namespace = {}
    for _, source in read_code_blocks("python.md"):
        exec(source, namespace)
    np.testing.assert_allclose(namespace["lifted"].lower, [0.841, 0.691, 0.5], atol=0.01)
    np.testing.assert_allclose(namespace["certificate"].estimate, [0.841, 0.691, 0.5], atol=0.002)
    assert namespace["learned"].scores(np.zeros(4)).shape == (2,)
    masked = namespace["dataset"].observation[:, 3]
    assert np.std(namespace["states"][:, 3] - masked) < 0.1 * masked.std()


@pytest.mark.slow  # CI runs it on Colab's versions
def test_notebook_runs():
    namespace = {}
    for cell in json.loads((ROOT / "docs/colab.ipynb").read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(line for line in cell["source"] if not line.startswith("%")), namespace)
    assert 0.8 < namespace["certificate"].lower[0] < 1
    assert namespace["returns"]["denoised"] > 1.5 * namespace["returns"]["undefended"]
