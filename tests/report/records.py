"""Records written out by hand, as format 1 has them."""

import nbformat

from workbench.report.record import MIME

CASE = {"tokens": 4096, "share": 1.0, "pass": "forward"}


def row(contender, ms, baseline_ms=None, reach=0.005, **fields):
    entry = {"study": "s", "case": CASE, "contender": contender, "status": "ok", "ms": ms, "mib": 100.0}
    if baseline_ms:
        ratio = baseline_ms / ms
        entry |= {"speedup": ratio, "speedup_low": ratio / (1 + reach), "speedup_high": ratio * (1 + reach)}
    return entry | fields


def record(ms=1.0, baseline_ms=2.0, *, name="workbench", mine=None, **fields):
    return {
        "format": 1,
        "notebook": "linear_logp",
        "complete": True,
        "parameters": {"vocab": None},
        "device": {"name": "NVIDIA H100 80GB HBM3", "type": "cuda"},
        "commit": None,
        "kernel_hash": "then",
        "rows": [row("torch", baseline_ms), row(name, ms, baseline_ms, **mine or {})],
        "races": [{"study": "s", "case": CASE, "label": "tokens 4,096", "baseline": "torch", "noise": 0.005}],
        "headline": [{"title": "forward", "size": "small", "study": "s", "case": CASE, "contender": name}],
    } | fields


def saved(path, *records):
    outputs = [nbformat.v4.new_output("display_data", {MIME: each, "text/plain": "é"}) for each in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("run", outputs=outputs)]), path)
    return path
