"""The migration of files in which independent draws were split into chains."""

import numpy as np
import xarray as xr

_INDEPENDENT_METHODS = "ml", "map", "advi"


def merge_independent_chains(tree: xr.DataTree) -> xr.DataTree:
    """Concatenate the chains of an "ml", "map" or "advi" fit, in every group that has the posterior's."""
    posterior = tree["posterior"]
    if tree.attrs.get("method") not in _INDEPENDENT_METHODS or posterior.sizes.get("chain", 1) == 1:
        return tree

    def merge_chains(group: xr.Dataset) -> xr.Dataset:
        if any(group.sizes.get(dim) != posterior.sizes.get(dim) for dim in ("chain", "draw")):
            return group
        chain, draw = np.indices((group.sizes["chain"], group.sizes["draw"])).reshape(2, 1, -1)
        indexers = {
            "chain": xr.Variable(("chain", "draw"), chain),
            "draw": xr.Variable(("chain", "draw"), draw),
        }
        merged = group.drop_vars(["chain", "draw"], errors="ignore").isel(indexers)
        return merged.assign_coords(chain=[0], draw=np.arange(draw.size))

    return tree.map_over_datasets(merge_chains)
