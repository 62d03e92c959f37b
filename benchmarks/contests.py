"""The jobs that are timed side by side: who takes part, and how nearly their answers must agree."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.harness import Row

#: How many values of an answer are kept and compared.
COMPARED = 8
DRAWS = 500


@dataclass(frozen=True)
class Contest:
    """`entries` has the peers by workload. A peer runs the job `rival`, by default the same one."""

    entries: dict[str, tuple[str, ...]]
    tolerance: float
    rival: str | None = None


_SAMPLERS = ("textbook PyMC", "Stan")
_PYPI_MIRT = ("PyPI mirt", "PyPI mirt (SQUAREM)")
_SCORED = dict.fromkeys(["calibration", "census"], ("PyPI mirt", "TAM", "R mirt"))
CONTESTS = {
    "nuts": Contest(dict.fromkeys(["classroom", "calibration", "guessing", "country"], _SAMPLERS), 0.1),
    "converged": Contest(
        {"calibration": ("R mirt",), "country": ("glmmTMB",), "leaderboard": ()}, 0.1, rival="ml"
    ),
    "ml": Contest(
        dict.fromkeys(["classroom", "calibration", "census"], (*_PYPI_MIRT, "TAM", "R mirt"))
        | {"guessing": (*_PYPI_MIRT, "R mirt"), "country": ("glmmTMB", "lme4")}
        | dict.fromkeys(["wide", "adaptive"], (*_PYPI_MIRT, "TAM"))
        | {"wide_rasch": ("TAM",), "slider": (*_PYPI_MIRT, "R mirt"), "leaderboard": ()},
        0.1,
    ),
    "map": Contest({"leaderboard": ()}, 0),
    "mixture": Contest({"classes": ("sirt",)}, 0),
    "latent_class": Contest({"classes": ("sirt",)}, 0),
    "eap": Contest(dict.fromkeys(_SCORED, ("PyPI mirt", "R mirt")), 0.02),
    # R's mirt would need some 20 minutes for the census.
    "wle": Contest(_SCORED | {"census": ("PyPI mirt", "TAM")}, 0.02),
    "values": Contest(_SCORED, 0.03),
}


def get_model_name(workload: str) -> str:
    families = {"guessing": "3PL", "wide_rasch": "Rasch", "slider": "GRM"}
    return "crossed" if "country" in workload else families.get(workload, "2PL")


def format_answer(values: ArrayLike) -> str:
    return " ".join(f"{value:.4f}" for value in np.ravel(values)[:COMPARED])


def summarise_sampling(seconds: float, posterior: object, names: list[str]) -> Row:
    """The least bulk ESS and the highest R-hat over the named variables. The answer is the first of them."""
    import arviz as az

    ess, rhat = (function(posterior, var_names=names).data_vars.values() for function in (az.ess, az.rhat))
    return {
        "seconds": seconds,
        "chains": posterior.sizes["chain"],
        "least_ess": min(float(values.min()) for values in ess),
        "rhat": max(float(values.max()) for values in rhat),
        "answer": format_answer(posterior[names[0]].mean(["chain", "draw"])),
    }
