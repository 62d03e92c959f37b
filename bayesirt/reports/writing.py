"""Assembling the sections of a report, and writing its file."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from os import PathLike
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from bayesirt.aliases import Seed
from bayesirt.equating import Scale
from bayesirt.errors import DataError, ModelError, collect_warnings, format_labels
from bayesirt.plots.wright_map import LevelCuts
from bayesirt.progress import track_progress
from bayesirt.reports import curves, design, diagnostics, items, population
from bayesirt.reports.analyses import Analyses
from bayesirt.reports.blocks import Block, Omission, SectionBuilder, Subheading, Text
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import is_multidimensional
from bayesirt.storage.saving import write_file_atomically

_CHAPTERS: dict[str, dict[str, SectionBuilder]] = {
    "Summary": {"Model": design.describe_model, "Flags": items.list_flags},
    "Design": {"Sample": design.describe_sample, "Item list": design.list_items},
    "Items": {
        "Classical statistics": items.tabulate_classical_statistics,
        "Item parameters": items.tabulate_parameters,
        "Item fit": items.tabulate_item_fit,
        "Distractors": items.tabulate_distractors,
    },
    "Persons": {
        "Population": population.describe_population,
        "Reliability": population.tabulate_reliability,
        "Test information": population.draw_information,
        "Wright map": population.draw_wright_map,
    },
    "Diagnostics": {
        "Estimation": diagnostics.describe_estimation,
        "Model fit": diagnostics.describe_model_fit,
        "Local dependence": diagnostics.tabulate_local_dependence,
        "Total scores": diagnostics.draw_score_distribution,
    },
    "Curves": {"Item characteristic curves": curves.draw_item_curves},
}
_SECTIONS_BY_DIMENSION = (
    population.draw_information,
    population.draw_wright_map,
    diagnostics.describe_model_fit,
    diagnostics.draw_score_distribution,
    curves.draw_item_curves,
)


def write_report(
    fit: Fit,
    path: str | PathLike[str],
    *,
    title: str = "Calibration report",
    scale: Scale | None = None,
    cuts: LevelCuts | None = None,
    seed: Seed = 0,
    progressbar: bool = True,
) -> None:
    """Write a calibration report as one self-contained HTML file.

    The report covers the design, the item parameters and their flags, the curves, reliability and the
    diagnostics. It has no person-level data. A section that the model does not support states the reason.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    path : str or path
        The file to write. An existing file is replaced only once the new one is complete.
    title : str
        The report's heading.
    scale, cuts : optional
        The reporting scale and the levels of the Wright map, as in `plot_wright_map`.
    seed : int or Generator, optional
        For the predictive checks. The default is fixed, so that one fit always gives the same report.
    progressbar : bool
        Whether to show a progress bar.

    See Also
    --------
    plot_wright_map : One of its figures.
    write_csv : Write a single table.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> birt.write_report(fit, "report.html", title="LSAT, section 7")
    """
    analyses, path = Analyses(validate_fit(fit), scale, cuts, seed), Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"`path` must name a file, but {str(path)!r} is a directory.")
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"There is no directory {str(path.parent)!r} to save {path.name!r} in.")
    if scale is not None or cuts is not None:
        for part in analyses.dimensions.values() if is_multidimensional(fit) else [analyses]:
            _ = part.wright_map  # An invalid argument must raise, and not become an omitted section.
    chapters: dict[str, dict[str, list[Block]]] = {name: {} for name in _CHAPTERS}
    steps = [(chapter, *section) for chapter, sections in _CHAPTERS.items() for section in sections.items()]
    for chapter, heading, build_blocks in track_progress(steps, "Writing the report", progressbar):
        is_repeated = is_multidimensional(fit) and build_blocks in _SECTIONS_BY_DIMENSION
        build_blocks = partial(_repeat_section, build_blocks) if is_repeated else build_blocks
        chapters[chapter][heading] = _build_section(build_blocks, analyses)
    environment = Environment(
        loader=PackageLoader("bayesirt.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html").render(
        title=title, chapters=chapters, version=version("bayesirt")
    )
    write_file_atomically(path, page.encode(errors="replace"))


def _repeat_section(build_blocks: SectionBuilder, analyses: Analyses) -> Iterator[Block]:
    """Yield the section for each dimension."""
    parts = analyses.dimensions
    item_ids = analyses.fit.data.item_ids
    if len(omitted := item_ids.drop([item for part in parts.values() for item in part.fit.data.item_ids])):
        yield Text(f"Items with cross-loadings are omitted here: {format_labels(omitted)}.")
    for name, part in parts.items():
        yield Subheading(f"Dimension {name}")
        yield from _build_section(build_blocks, part)


def _build_section(build_blocks: SectionBuilder, analyses: Analyses) -> list[Block]:
    """Return the section's blocks and its warnings, or the reason why the fit does not support it."""
    with collect_warnings() as messages:
        try:
            blocks = list(build_blocks(analyses))
        except (DataError, ModelError) as error:
            return [Omission(str(error))]
    return [*blocks, *(Text(f"Warning: {message}") for message in dict.fromkeys(messages))]
