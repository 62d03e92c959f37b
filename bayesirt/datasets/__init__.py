"""Small real data sets for examples and teaching, with their credits.

See Also
--------
datasets.load : Load a data set.
datasets.names : List the data sets.

Examples
--------
>>> birt.datasets.load("lsat")
<Responses: 1,000 persons, 5 items, 5,000 responses scored 0-1>
"""

from bayesirt.datasets.catalogue import load, names

__all__ = ["load", "names"]
