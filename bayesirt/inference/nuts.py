"""NUTS by nutpie, in whitened coordinates."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from bayesirt._backend.native import Affine
from bayesirt.errors import ModelError, format_labels
from bayesirt.inference.convergence import MAX_RHAT, MIN_ESS, TARGET_RHAT, Convergence
from bayesirt.inference.density import Density
from bayesirt.inference.normal import BlockLowRankNormal
from bayesirt.parallel import check_cancellation, get_core_count, limit_blas_threads
from bayesirt.validation import validate_integer, validate_probability

_STATISTICS = ["diverging", "depth", "maxdepth_reached", "n_steps", "step_size", "energy", "logp"]
_RESERVED_SETTINGS = "draws", "tune", "chains", "cores", "seed", "save_warmup", "progress_bar", "blocking"
# A whitening is corrected along the directions in which the whitened draws have more than this variance.
_MAX_WHITENED_VARIANCE, _MAX_INFLATED_SIZE = 3.0, 700
# This integrator follows a standard normal exactly, so a step is an angle. From π/3 on, a trajectory makes
# a U-turn in three steps. Above π/2, draws would alternate between opposite points.
_INTEGRATOR_SETTINGS = {"exact_normal_trajectory": True, "max_step_size": 1.3}


@dataclass(frozen=True)
class SamplerOptions:
    """The sampler's options, under PyMC's names. Without `draws`, sampling may be extended."""

    draws: int | None = None
    tune: int = 200
    chains: int = 4
    cores: int | None = None
    target_accept: float = 0.8
    max_treedepth: int = 8
    progressbar: bool = True
    nuts: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate_integer("tune", self.tune)
        validate_integer("chains", self.chains)
        validate_integer("max_treedepth", self.max_treedepth)
        validate_integer("draws", self.n_draws if self.draws is None else self.draws, 10)
        validate_integer("cores", 1 if self.cores is None else self.cores)
        validate_probability("target_accept", self.target_accept)
        if not isinstance(self.nuts, Mapping):
            raise ModelError(f"`nuts` must be a mapping of nutpie's settings, not {self.nuts!r}.")
        if reserved := [name for name in self.nuts if name in _RESERVED_SETTINGS]:
            raise ModelError(
                f"`nuts` cannot set {format_labels(reserved)}. Use the options of `fit` instead."
            )

    @property
    def n_draws(self) -> int:
        return self.draws or 1000


#: The options for an approximately normal posterior.
NORMAL_OPTIONS = SamplerOptions(tune=100, target_accept=0.75)


def sample_nuts(
    density: Density,
    whitening: BlockLowRankNormal,
    build_posterior: Callable[[np.ndarray], xr.Dataset],
    sampler_options: SamplerOptions,
    rng: np.random.Generator,
) -> tuple[np.ndarray, xr.Dataset, list[str]]:
    """Return the points by chain and draw, sampler statistics, and convergence warning messages.

    The diagnostics use the output of `build_posterior`. Unless `draws` is set, a run that fails them
    is retried: with more draws or, after a divergence, from scratch with a smaller step size. If more draws
    would not suffice, it first restarts with a whitening that the draws have corrected.
    """

    def run_sampler(sampler_options: SamplerOptions) -> tuple[np.ndarray, xr.Dataset]:
        return run_chains(density, whitening, sampler_options, rng)

    # PyMC accepts these two options inside `nuts`, under the same names.
    settings = dict(sampler_options.nuts)
    options = {name: settings.pop(name) for name in ("target_accept", "max_treedepth") if name in settings}
    sampler_options = replace(sampler_options, nuts=settings, **options)
    points, statistics = run_sampler(sampler_options)
    convergence = Convergence.from_posterior(build_posterior(points), statistics)
    if sampler_options.draws is not None:
        return points, statistics, convergence.get_warning_messages(MAX_RHAT)
    needs_restart = (
        not convergence.divergences
        and convergence.ess.min() < MIN_ESS / 3
        and whitening.size <= _MAX_INFLATED_SIZE
    )
    if needs_restart:
        whitening, sampler_options = (
            _inflate_covariance(whitening, points),
            _increase_target_accept(sampler_options),
        )
        points, statistics = run_sampler(sampler_options)
        convergence = Convergence.from_posterior(build_posterior(points), statistics)
    if not convergence.get_warning_messages(TARGET_RHAT):
        return points, statistics, []

    if convergence.divergences:
        points, statistics = run_sampler(_increase_target_accept(sampler_options))
    else:
        if needs_restart:
            # The second run gives a better estimate of the variances.
            whitening = _inflate_covariance(whitening, points)
            sampler_options = replace(sampler_options, draws=3 * sampler_options.n_draws)
        extra_points, extra_statistics = run_sampler(sampler_options)
        points = np.concatenate([points, extra_points], axis=1)
        statistics = xr.concat([statistics, extra_statistics], "draw").assign_coords(
            draw=np.arange(points.shape[1])
        )
    return (
        points,
        statistics,
        Convergence.from_posterior(build_posterior(points), statistics).get_warning_messages(TARGET_RHAT),
    )


def _increase_target_accept(sampler_options: SamplerOptions) -> SamplerOptions:
    target_accept = max(sampler_options.target_accept, 0.98)
    return replace(sampler_options, target_accept=target_accept, tune=2 * sampler_options.tune)


def _inflate_covariance(whitening: BlockLowRankNormal, points: np.ndarray) -> BlockLowRankNormal:
    """Add a low-rank term for each direction in which `points` vary far more than `whitening` implies."""
    z = np.linalg.lstsq(
        whitening.covariance_factor, (points - whitening.centre).reshape(-1, whitening.size).T
    )[0]
    variances, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(z)))
    is_underestimated = variances > _MAX_WHITENED_VARIANCE
    right = eigenvectors.T[is_underestimated]
    left = (np.sqrt(variances[is_underestimated]) - 1)[:, None] * right @ whitening.covariance_factor.T
    return replace(
        whitening, left=np.vstack([whitening.left, left]), right=np.vstack([whitening.right, right])
    )


def run_chains(
    density: Density, whitening: BlockLowRankNormal, sampler_options: SamplerOptions, rng: np.random.Generator
) -> tuple[np.ndarray, xr.Dataset]:
    # Imported lazily, because nutpie imports ArviZ and matplotlib, which an ML fit does not use.
    import nutpie

    from bayesirt._backend.nutpie_model import NativeModel

    block_factor = whitening.block_factor.tocoo()
    affine = Affine(
        whitening.centre,
        block_factor.row,
        block_factor.col,
        block_factor.data,
        whitening.left,
        whitening.right,
    )
    model = NativeModel(dims={}, density=density.bind_native_density(affine))
    options = {
        "target_accept": sampler_options.target_accept,
        "maxdepth": sampler_options.max_treedepth,
        **_INTEGRATOR_SETTINGS,
        **sampler_options.nuts,
    }
    with limit_blas_threads():
        # A blocking call would return a partial trace on Ctrl-C.
        try:
            sampler = nutpie.sample(
                model,
                draws=sampler_options.n_draws,
                tune=sampler_options.tune,
                chains=sampler_options.chains,
                cores=sampler_options.cores or min(sampler_options.chains, get_core_count()),
                seed=int(rng.integers(2**32)),
                save_warmup=False,
                progress_bar=sampler_options.progressbar,
                blocking=False,
                **options,
            )
        except AttributeError as error:
            raise ModelError(f"nutpie rejected `nuts`={dict(sampler_options.nuts)}: {error}") from error
        try:
            trace = None
            # Poll with a short timeout, because a thread receives KeyboardInterrupt only between waits.
            while trace is None:
                check_cancellation()
                with suppress(TimeoutError):
                    trace = sampler.wait(timeout=0.2)
        except KeyboardInterrupt:
            sampler.cancel()
            raise
    statistics = trace["sample_stats"].to_dataset()[_STATISTICS]
    # ArviZ reads PyMC's name for this statistic.
    statistics["reached_max_treedepth"] = statistics["maxdepth_reached"]
    return whitening.transform_standard_normal(trace["posterior"]["z"].to_numpy()), statistics
