"""The command line. It exits with 1 for a finding, such as a regression, and with 2 for what it cannot do."""

import json
import math
from pathlib import Path
from typing import Any

import click

from workbench.kernels import sources
from workbench.report import compare as comparison
from workbench.report import dashboard as board
from workbench.report import export as exporting
from workbench.report.record import RunError, read

PATH = click.Path(path_type=Path)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on it
        except (ValueError, OSError) as error:
            click.echo(f"workbench: {error}", err=True)
            ctx.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kernel-workbench")
def main() -> None:
    """Renders, compares and publishes kernel benchmarks."""


@main.command()
@click.argument("notebooks", nargs=-1)
@click.option("-p", "--parameter", "given", nargs=2, multiple=True, metavar="NAME VALUE", help="As for papermill.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="The folder, in place of runs/<device>.")
@click.option("--html", is_flag=True, help="Write a web page beside each report.")
def run(notebooks: tuple[str, ...], given: tuple[tuple[str, str], ...], out: Path | None, html: bool) -> None:
    """Render NOTEBOOKS, given by name or path; by default all."""
    from workbench.studies import render

    paths = render.find(notebooks)
    parameters = render.parameters_for(paths, given)
    if out is not None and any(out.resolve() == path.resolve().parent for path in paths):
        raise ValueError(f"--out {out} holds the notebook itself, which its report would replace")
    (out or Path("runs")).mkdir(parents=True, exist_ok=True)  # so that a folder that cannot be made fails now
    failures = []
    for path, own in zip(paths, parameters, strict=True):
        try:
            click.echo(render.render(path, own, out, html))
        except RunError as error:  # a model that cannot be downloaded must not cost the other reports
            failures.append(str(error))
    if failures:
        raise RunError("\n".join(failures))


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
def init(folder: Path) -> None:
    """Copy the notebooks to FOLDER/notebooks, for editing. A file that exists is left alone."""
    from workbench.studies import render

    (folder / render.LOCAL).mkdir(parents=True, exist_ok=True)
    for shipped in sorted(render.SHIPPED.glob("*.ipynb")):
        target = folder / render.LOCAL / shipped.name
        if target.exists():
            click.echo(f"{target} exists, and was left as it is")
        else:
            target.write_bytes(shipped.read_bytes())
            click.echo(target)


def _share(context: click.Context, option: click.Parameter, text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise click.BadParameter(f"expected a percentage such as 3%, got {text!r}")
    return number if number < 1 and "%" not in text else number / 100


@main.command()
@click.argument("old", type=PATH)
@click.argument("new", type=PATH)
@click.option("--threshold", default="3%", show_default=True, callback=_share, help="3%, 3 and 0.03 are the same.")
def compare(old: Path, new: Path, threshold: float) -> None:
    """Print what changed from run OLD to run NEW, as Markdown. Exit with 1 on a regression."""
    found = comparison.compare(read(old), read(new), threshold)
    click.echo(found.markdown)
    raise SystemExit(1 if found.regressions else 0)


@main.command()
@click.argument("path", metavar="RUN", type=PATH)
@click.option("--csv/--json", "as_csv", default=True, help="The format; CSV by default.")
def export(path: Path, as_csv: bool) -> None:
    """Print the rows of RUN."""
    record = read(path)
    if not record["complete"]:
        click.echo(f"workbench: {path} is an incomplete run; these are the rows that it finished", err=True)
    click.echo(exporting.csv(record) if as_csv else json.dumps(record["rows"], indent=1, sort_keys=True), nl=not as_csv)


@main.command()
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if a file differs from the runs.")
def dashboard(check: bool) -> None:
    """Write runs/README.md and the README's figures from the reports in runs/<device>."""
    if not Path("runs").is_dir():
        raise ValueError("there is no folder runs here: `workbench run` makes one")
    pages = board.pages(Path("runs"), Path("README.md"), sources.digest)
    outdated = {path: content for path, content in pages.items() if board.differs(path, content)}
    for path, content in outdated.items():
        if not check:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        click.echo(f"{path} differs from the runs: run `workbench dashboard`" if check else path)
    raise SystemExit(1 if check and outdated else 0)


@main.command()
def doctor() -> None:
    """Say which back ends and peers work here, and how to get the rest."""
    from workbench.studies.doctor import examine

    shown, healthy = examine()
    click.echo(shown.text)
    raise SystemExit(0 if healthy else 1)


@main.command()
@click.argument("names", nargs=-1, metavar="[OP or OP:CASE]...")
@click.option("--cases", "count", default=30, show_default=True, type=click.IntRange(1, 500), help="For each op.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0, 2**31))
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="A .json file for the record.")
def sweep(names: tuple[str, ...], count: int, seed: int, out: Path | None) -> None:
    """Race each op on random cases. Exit with 1 if it is wrong or fails in one."""
    from workbench.studies.sweep import findings, races

    record = races.sweep(names, count, seed, out)
    click.echo(findings.summary(record).text)
    raise SystemExit(1 if findings.failures(record) else 0)


@main.command()
@click.option("--tries", default=100, show_default=True, type=click.IntRange(1, 500))
@click.option("--seconds", default=0.5, show_default=True, help="Of timing in each try.")
def calibrate(tries: int, seconds: float) -> None:
    """Measure how often a race errs on this GPU, and how well the timers agree."""
    from workbench.studies import calibration

    for line in calibration.calibrate(tries, seconds):
        click.echo(line)
