"""The measurement model: item families, their parameters, loadings and anchors."""

from bayesirt.measurement.anchors import Anchors
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.measurement.item_map import ItemMap
from bayesirt.measurement.loadings import Loadings
from bayesirt.measurement.model import ItemTensors, MeasurementModel

__all__ = ["Anchors", "ItemCurves", "ItemMap", "ItemTensors", "Loadings", "MeasurementModel"]
