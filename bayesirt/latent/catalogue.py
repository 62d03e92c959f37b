"""The shapes of ability within groups, by name."""

from bayesirt.errors import ModelError, suggest_name
from bayesirt.latent.location_scale import LocationScale
from bayesirt.latent.log_spline import LogSpline
from bayesirt.latent.normal import Normal

_DISTRIBUTIONS: dict[str, type[LocationScale]] = {cls.name: cls for cls in (Normal, LogSpline)}


def get_distribution_class(name: object) -> type[LocationScale]:
    if not isinstance(name, str) or name.lower() not in _DISTRIBUTIONS:
        raise ModelError(f"Unknown `distribution` {name!r}. {suggest_name(name, _DISTRIBUTIONS)}")
    return _DISTRIBUTIONS[name.lower()]
