"""Writing `report.html`."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.io.drafts import remove_marked
from bitloc.io.poses import Given
from bitloc.report.html import page
from bitloc.report.html.run_page import run_page
from bitloc.report.run_files import TABLE, Run

if TYPE_CHECKING:
    from bitloc.site.site import Site

File = str | os.PathLike[str]


def write_report(
    folder: File, reference: Given | None = None, output: File | None = None, topic: str | None = None
) -> Path:
    """The report of a saved run or site, in its folder or at `output`. With a `reference`, a run's shows its errors."""
    folder = Path(folder)
    path = folder / page.FILE if output is None else Path(output)
    if (folder / TABLE).is_file():
        page.save(run_page(Run(folder), reference, topic), path)
    elif not (folder / "site.json").is_file():
        raise BitlocError(
            f"{folder} is not a run or a site. Give a folder that `bitloc localize` or `bitloc build` wrote."
        )
    elif reference is not None:
        raise BitlocError(f"{folder} is a site, and only a run can be compared with a reference. Leave that out.")
    else:
        from bitloc.site.site import Site

        page.save(_site_page(Site.load(folder), folder), path)
    return path


def add_site_report(site: "Site", folder: File) -> None:
    """For a site that was just saved there."""
    _add(Path(folder), lambda: _site_page(site, Path(folder)))


def add_run_report(folder: Path, reference: Given | None = None) -> None:
    def make() -> page.Page:
        run = Run(folder)
        if reference is not None:
            try:
                return run_page(run, reference)
            except BitlocError:
                warnings.warn("The report shows no errors: the reference does not fit the run.", BitlocWarning, 2)
        return run_page(run)

    _add(folder, make)


def _add(folder: Path, make: Callable[[], page.Page]) -> None:
    """The job's own result is saved by now, and stands whether or not its report can be."""
    try:
        remove_marked(folder / page.FILE, page.MARK)  # it is of what was there before
        page.save(make(), folder / page.FILE)
    except (BitlocError, OSError) as error:
        warnings.warn(f"No report was written. {error}", BitlocWarning, stacklevel=3)


def _site_page(site: "Site", folder: Path) -> page.Page:
    from bitloc.report.html.site_page import site_page  # a run's report needs no kernels

    return site_page(site, folder.resolve().name)
