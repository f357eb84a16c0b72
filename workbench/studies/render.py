"""Executes a notebook with papermill, and files the result. A failed run never replaces a good one."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter
from papermill.cli import _resolve_type
from papermill.translators import translate_parameters
from traitlets import default

from workbench.kernels.sources import CSRC
from workbench.report import dashboard
from workbench.report.privacy import scrub, without_folders
from workbench.report.record import RunError, read
from workbench.studies.parameters import refuse_unknown

SHIPPED = CSRC.parent / "notebooks"
LOCAL = Path("notebooks")


class _ThisPython(AsyncKernelManager):
    """An installed kernel that is named python3 may belong to another environment."""

    @default("kernel_spec_manager")
    def _only_native(self) -> KernelSpecManager:
        return KernelSpecManager(kernel_dirs=[])


def _literal(path: Path) -> str:
    """papermill reads braces in a path as a template."""
    return str(path).replace("{", "{{").replace("}", "}}")


def find(names: Sequence[str]) -> list[Path]:
    """A path, or a name. A copy in ./notebooks comes before the shipped notebook. With no names, all shipped ones."""
    shipped, paths = sorted(path.stem for path in SHIPPED.glob("*.ipynb")), []
    for name in names or shipped:
        file = f"{name.removesuffix('.ipynb')}.ipynb"
        places = [Path(file), LOCAL / file, SHIPPED / file] if names else [LOCAL / file, SHIPPED / file]
        if (path := next((place for place in places if place.is_file()), None)) is None:
            raise RunError(f"there is no notebook {name}: give a path, or one of {', '.join(shipped)}")
        paths.append(path)
    if len({path.name for path in paths}) < len(paths):
        raise RunError("two of the notebooks have the same name, and one's report would replace the other's")
    return paths


def parameters_for(notebooks: Sequence[Path], given: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
    """Each notebook gets the parameters that it has. One that none has is an error, before anything runs."""
    known = []
    for path in notebooks:
        try:
            known.append(list(papermill.inspect_notebook(_literal(path))))
        except (ValueError, AttributeError, nbformat.ValidationError) as error:
            raise RunError(f"{path} is no notebook that papermill can read: {error}") from None
    refuse_unknown([name for name, _ in given], list(dict.fromkeys(name for names in known for name in names)))
    return [{name: _resolve_type(value) for name, value in given if name in names} for names in known]


def _cleaned(path: Path) -> Any:
    notebook = nbformat.read(path, as_version=4)
    for key in "input_path", "output_path", "environment_variables":
        notebook.metadata.get("papermill", {}).pop(key, None)
    given = notebook.metadata.get("papermill", {}).get("parameters", {})
    given |= {name: without_folders(value) for name, value in given.items()}
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.get("tags", []):
            cell.source = translate_parameters("python3", "python", given)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if output.output_type == "stream":  # a warning names the file that raised it
            output.text = scrub(output.text)
    return notebook


def _write(path: Path, content: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(content, encoding="utf-8")
    partial.replace(path)


def render(source: Path, parameters: dict[str, Any], out: Path | None, html: bool) -> Path:
    """Returns the report's path: in `out`, or else in runs/<device>."""
    failed = (out or Path("runs")) / f"{source.stem}.failed.ipynb"
    with tempfile.TemporaryDirectory() as folder:
        executed = Path(folder, "out.ipynb")
        try:
            papermill.execute_notebook(
                _literal(source), executed, parameters, kernel_name="python3", kernel_manager_class=_ThisPython
            )
            record = read(executed)
            if not record["complete"]:
                raise RunError("its run is incomplete")
        except (papermill.PapermillExecutionError, DeadKernelError, RunError, KeyboardInterrupt) as error:
            if executed.exists():
                _write(failed, nbformat.writes(_cleaned(executed)))
            if isinstance(error, KeyboardInterrupt):
                raise
            cause = (
                f"{error.ename}: {error.evalue}" if isinstance(error, papermill.PapermillExecutionError) else str(error)
            )
            raise RunError(
                f"{source.name} failed: {cause.replace(str(executed), 'it')}\nWhat ran is in {failed}"
            ) from None
        notebook = _cleaned(executed)
    target = (out or Path("runs", dashboard.folder(record["device"]))) / source.name
    # nbformat's indentation would be a quarter of the file.
    _write(target, json.dumps(json.loads(nbformat.writes(notebook)), indent=0, ensure_ascii=False) + "\n")
    if html:
        _write(
            target.with_suffix(".html"),
            HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": source.stem}})[0],
        )
    failed.unlink(missing_ok=True)
    return target
