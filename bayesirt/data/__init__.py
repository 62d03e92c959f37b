"""Responses: reading them, scoring their codes, and checking them before a fit."""

from bayesirt.data.cells import Cells
from bayesirt.data.distractors import analyse_distractors
from bayesirt.data.io.files import DataFile
from bayesirt.data.io.irw import read_irw
from bayesirt.data.io.pisa import read_pisa
from bayesirt.data.io.reader import read_responses
from bayesirt.data.io.timss import read_timss
from bayesirt.data.responses import Responses
from bayesirt.data.subsets import find_connected_subsets
from bayesirt.labels import normalize_labels

__all__ = [
    "Cells",
    "DataFile",
    "Responses",
    "analyse_distractors",
    "find_connected_subsets",
    "normalize_labels",
    "read_irw",
    "read_pisa",
    "read_responses",
    "read_timss",
]
