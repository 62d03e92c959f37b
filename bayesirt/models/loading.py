"""Opening a saved fit."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

from bayesirt.families import Family
from bayesirt.models.base import Model
from bayesirt.results import Fit
from bayesirt.storage.loading import read_fit


def load(path: str | PathLike[str], families: Iterable[Family] | Family = ()) -> Fit:
    """Load a fit that `Fit.save` wrote.

    The file contains only data, so loading it executes no code.

    Parameters
    ----------
    path : str or path
        A local netCDF file.
    families : Family or list of Family
        Any families of your own that the model uses, because a file cannot store their curves.

    Returns
    -------
    Fit
        The fit, with its model and whichever data were saved.

    Raises
    ------
    DataError
        If the file is damaged, is no saved fit, or comes from a newer format.

    See Also
    --------
    Fit.save : Save a fit.
    datasets.load : Load a bundled data set.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> fit.save("lsat.nc")
    >>> birt.load("lsat.nc").items()["slope"].round(2).tolist()
    [0.99, 1.08, 1.71, 0.76, 0.74]
    """
    families_by_name = {f.name: f for f in ([families] if isinstance(families, Family) else families)}
    return Fit(*read_fit(Path(path), list(iterate_model_classes()), families_by_name))


def iterate_model_classes(parent: type[Model] = Model) -> Iterator[type]:
    """Yield the subclasses of `parent` that this package defines."""
    for model_class in parent.__subclasses__():
        if model_class.__module__.startswith("bayesirt."):
            yield model_class
            yield from iterate_model_classes(model_class)
