"""Small races, and notebooks made on the spot, for the tests of everything above the kernels."""

import nbformat
import pytest
import torch

import workbench as wb

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def softmax(x):
    return x.softmax(-1)


def quick(contenders, inputs=None, **options):
    """The rows of a one-case race against `softmax`, by contender."""
    inputs = (torch.randn(64, 512),) if inputs is None else inputs
    result = wb.race(contenders, inputs, **{"reference": softmax, "seconds": 0.01, "isolate": False} | options)
    return {row["contender"]: row for row in result.record["rows"]}


def notebook(path, *sources, parameters=None):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    if parameters:
        cells.insert(0, nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path
