"""MCMC convergence diagnostics, which nutpie does not compute."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.errors import format_labels
from bayesirt.inference.rhat_ess import compute_rhat_and_ess
from bayesirt.parallel import map_chunks

TARGET_RHAT, MAX_RHAT, MIN_ESS = 1.01, 1.05, 400
# The number of quantities whose draws fit in the CPU cache together.
_CHUNK_SIZE = 16


@dataclass(frozen=True)
class Convergence:
    """Rank-normalised R-hat and the minimum of bulk and tail ESS, for each non-constant quantity."""

    rhat: pd.Series
    ess: pd.Series
    divergences: int
    max_treedepth_count: int

    @classmethod
    def from_posterior(cls, posterior: xr.Dataset, statistics: xr.Dataset) -> Self:
        """Diagnose variables whose first dims are chain and draw, given the sampler's `statistics`."""
        from arviz_base import rcParams

        names = [
            f"{name}[{', '.join(map(str, labels))}]" if labels else str(name)
            for name, variable in posterior.items()
            for labels in product(*(variable[dim].to_numpy() for dim in variable.dims[2:]))
        ]
        draws = np.concatenate([v.to_numpy().reshape(*v.shape[:2], -1) for v in posterior.values()], axis=-1)
        is_varying = np.isfinite(draws).all(axis=(0, 1)) & (draws != draws[0, 0]).any(axis=(0, 1))
        draws, index = np.moveaxis(draws, -1, 0)[is_varying], pd.Index(names)[is_varying]
        ci_prob = rcParams["stats.ci_prob"]
        diagnose_chunk = np.errstate(all="ignore")(lambda chunk: compute_rhat_and_ess(draws[chunk], ci_prob))
        rhat, ess = (
            np.hstack(map_chunks(diagnose_chunk, len(draws), _CHUNK_SIZE)) if len(draws) else np.empty((2, 0))
        )
        counts = (int(statistics[name].sum()) for name in ("diverging", "reached_max_treedepth"))
        return cls(pd.Series(rhat, index), pd.Series(ess, index).fillna(0), *counts)

    def get_warning_messages(self, max_rhat: float) -> list[str]:
        """Return a message with a remedy for divergences, R-hat above `max_rhat`, and ESS below `MIN_ESS`."""
        messages = []
        if self.divergences:
            messages.append(
                f"{self.divergences} draws diverged, so the posterior may be distorted. Raise "
                "`target_accept`, tighten the priors, or choose a simpler family."
            )
        if len(high_rhat := self.rhat[self.rhat > max_rhat].sort_values(ascending=False)):
            messages.append(
                f"The chains disagree (R-hat up to {high_rhat.iloc[0]:.3f}) on "
                f"{format_labels(high_rhat.index, 5)}. Raise `draws`; if that does not help, give these "
                "parameters constant values or tighter priors, or choose a simpler family."
            )
        if len(low_ess := self.ess[self.ess < MIN_ESS].sort_values()):
            messages.append(
                f"The effective sample size is below {MIN_ESS} (down to {low_ess.iloc[0]:.0f}) for "
                f"{format_labels(low_ess.index, 5)}. Raise `draws`."
            )
        # Truncated trajectories cost efficiency only, so they matter only where the chains mix poorly.
        if self.max_treedepth_count and (len(high_rhat) or len(low_ess)):
            messages[-1] += (
                f" {self.max_treedepth_count} draws reached the maximum tree depth: raise `max_treedepth`."
            )
        return messages
