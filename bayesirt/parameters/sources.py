"""The reported variables that carry a model's free values, as PyMC variables.

PyMC's functions read a model's free variables from a posterior by name. In `Model.pymc`, these are therefore
the reported vectors themselves, fixed and tied values included. A transform maps the sampler's coordinates,
of which there is one for each free value, to such a vector. `values` always has the earlier variables.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bayesirt.parameters.dirichlet import DirichletLogOdds
from bayesirt.parameters.graph import GaussianSite, StartingPoint, Tensor, Tensors
from bayesirt.parameters.independent import Independent, compute_standardisation

#: Returns the centre and the scale of unconstrained values, given the earlier variables.
type Standardisation = Callable[[Tensors], tuple[Tensor, Tensor]]
type Conversion = Callable[[Tensor, Tensors], Tensor]


class Source(ABC):
    """A reported vector as a function of `free_count` coordinates and of earlier variables."""

    name: str

    @property
    @abstractmethod
    def free_count(self) -> int: ...

    @property
    @abstractmethod
    def title(self) -> str:
        """The name of the prior distribution."""

    @property
    def initial_coordinates(self) -> np.ndarray:
        return np.zeros(self.free_count)

    @abstractmethod
    def constrain_coordinates(self, coordinates: Tensor, values: Tensors) -> tuple[Tensor, Tensor]:
        """Return the vector and the log Jacobian."""

    @abstractmethod
    def unconstrain_vector(self, vector: Tensor, values: Tensors) -> Tensor: ...

    @abstractmethod
    def build_logp(self, vector: Tensor, values: Tensors, is_sampled: bool) -> Tensor:
        """Return the log prior by element. If `is_sampled`, `vector` is from `constrain_coordinates`."""

    @abstractmethod
    def build_draw(self, rng: Variable, values: Tensors) -> tuple[Variable, Tensor]: ...

    def build_standard_distribution(self, values: Tensors) -> Tensor | None:
        """Return the vector as one of PyMC's distributions, if that has suitable coordinates."""
        return None


@dataclass(frozen=True, eq=False)
class FreeValues:
    """The free values of `parameter` at `selection`, and their coordinates."""

    parameter: Independent
    selection: np.ndarray
    standardise: Standardisation | None = None
    #: The scale and offset of a softplus transform, which replaces the logarithm of a positive value.
    softplus: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def from_parameter(
        cls, parameter: Independent, start: StartingPoint, selection: np.ndarray | None = None
    ) -> FreeValues:
        """Values with a nested normal prior are partially centred at their sites in `start`."""
        selection = np.arange(parameter.free_count) if selection is None else selection
        if not parameter.prior.is_nested_normal:
            return cls(parameter, selection)
        site = start.prior_sites.get(parameter.variable_name, np.zeros((2, parameter.free_count)))
        site = GaussianSite(site[0][selection], site[1][selection])
        return cls(
            parameter,
            selection,
            lambda values: compute_standardisation(parameter.compute_prior_settings(values, selection), site),
        )

    @property
    def has_default_coordinates(self) -> bool:
        return self.standardise is None and self.softplus is None

    @property
    def initial_coordinates(self) -> np.ndarray:
        return (
            self.parameter.compute_initial_values(None, True)[self.selection] * self.has_default_coordinates
        )

    def get_settings(self, values: Tensors) -> Tensors:
        return self.parameter.compute_prior_settings(values, self.selection)

    def build_distribution(self, values: Tensors) -> Tensor:
        return self.parameter.prior.build_distribution(self.get_settings(values), size=len(self.selection))

    def constrain_coordinates(self, coordinates: Tensor, values: Tensors) -> tuple[Tensor, Tensor]:
        centre, scale = self.standardise(values) if self.standardise else (0.0, 1.0)
        x, (lower, upper) = centre + scale * coordinates, self.parameter.prior.support
        if self.softplus is not None:
            x += self.softplus[1]
            free_values, log_derivative = (
                self.softplus[0] * pt.softplus(x),
                np.log(self.softplus[0]) - pt.softplus(-x),
            )
        elif np.isfinite(upper - lower):
            free_values = lower + (upper - lower) * pt.sigmoid(x)
            log_derivative = np.log(upper - lower) - pt.softplus(x) - pt.softplus(-x)
        elif np.isfinite(lower) or np.isfinite(upper):
            free_values, log_derivative = lower + pt.exp(x) if np.isfinite(lower) else upper - pt.exp(x), x
        else:
            free_values, log_derivative = x, pt.zeros_like(x)
        log_derivative += pt.log(pt.as_tensor(scale)) + self.parameter.build_log_jacobian(free_values)
        return free_values, log_derivative.sum()

    def unconstrain_vector(self, free_values: Tensor, values: Tensors) -> Tensor:
        centre, scale = self.standardise(values) if self.standardise else (0.0, 1.0)
        lower, upper = self.parameter.prior.support
        if self.softplus is not None:
            ratio = free_values / self.softplus[0]
            x = ratio + pt.log1mexp(-ratio) - self.softplus[1]
        elif np.isfinite(lower) and np.isfinite(upper):
            x = pt.log(free_values - lower) - pt.log(upper - free_values)
        elif np.isfinite(lower) or np.isfinite(upper):
            x = pt.log(free_values - lower if np.isfinite(lower) else upper - free_values)
        else:
            x = free_values
        return (x - centre) / scale


@dataclass(frozen=True, eq=False)
class ParameterSource(Source):
    """A base vector of fixed values and of free values from `segments`, which `write` converts."""

    name: str
    segments: Sequence[FreeValues]
    fixed_values: np.ndarray
    #: By element of the base vector, its index among the free values of all segments, or -1.
    free_codes: np.ndarray
    #: From the base vector to the reported one, and back. None stands for the identity.
    write: Conversion | None = None
    read: Conversion | None = None
    #: Whether `write` is elementwise, with a derivative that depends on other variables.
    has_varying_jacobian: bool = False
    #: Whether a fit's draws can differ from `fixed_values`, as those of uncertain anchors do.
    has_uncertain_values: bool = False

    @classmethod
    def from_parameters(
        cls,
        name: str,
        parameters: Sequence[Independent],
        start: StartingPoint,
        write: Conversion | None = None,
        read: Conversion | None = None,
    ) -> ParameterSource:
        """The base vector concatenates `parameters`. By default, the first defines the conversions."""
        first, offsets = parameters[0], np.cumsum([0, *(p.free_count for p in parameters)])
        if write is None and type(first) is not Independent:
            write, read = (
                lambda x, _: first.build_reported_values(x),
                lambda x, _: first.read_reported_values(x),
            )
        codes = [np.where(p.is_free, p.free_codes + k, -1) for p, k in zip(parameters, offsets, strict=False)]
        segments = [FreeValues.from_parameter(parameter, start) for parameter in parameters]
        fixed_values = np.concatenate([parameter.fixed_values for parameter in parameters])
        return cls(name, segments, fixed_values, np.concatenate(codes), write, read)

    @property
    def free_count(self) -> int:
        return int(self.free_codes.max(initial=-1)) + 1

    @property
    def title(self) -> str:
        names = (segment.parameter.prior_title for segment, _ in self._parts)
        return " / ".join(dict.fromkeys(names))

    @property
    def initial_coordinates(self) -> np.ndarray:
        return np.concatenate([np.empty(0), *(segment.initial_coordinates for segment, _ in self._parts)])

    def read_base(self, vector: Tensor, values: Tensors) -> Tensor:
        return self.read(vector, values) if self.read else vector

    def constrain_coordinates(self, coordinates: Tensor, values: Tensors) -> tuple[Tensor, Tensor]:
        results = [segment.constrain_coordinates(coordinates[rows], values) for segment, rows in self._parts]
        log_jacobian = pt.as_tensor(sum(result[1] for result in results))
        return self._assemble_vector([result[0] for result in results], values), log_jacobian

    def unconstrain_vector(self, vector: Tensor, values: Tensors) -> Tensor:
        free_values = self.read_base(vector, values)[self._first_indices]
        return pt.concatenate(
            [segment.unconstrain_vector(free_values[rows], values) for segment, rows in self._parts]
        )

    def build_logp(self, vector: Tensor, values: Tensors, is_sampled: bool) -> Tensor:
        base = self.read_base(vector, values)
        free_values = base[self._first_indices]
        logp = pt.concatenate(
            [pm.logp(segment.build_distribution(values), free_values[rows]) for segment, rows in self._parts]
        )
        # For a sampled vector, this term would cancel against its counterpart in `constrain_coordinates`.
        if self.has_varying_jacobian and self.write and not is_sampled:
            derivative = cast("Tensor", pt.grad(self.write(base, values)[self._first_indices].sum(), base))
            logp -= pt.log(pt.abs(derivative[self._first_indices]))
        # A base vector of differences has no element for the first label.
        logp = pt.zeros_like(vector)[self._first_indices - len(self.free_codes)].set(logp)
        if is_sampled or self.has_uncertain_values:
            return logp
        expected = self._assemble_vector([free_values], values)
        return pt.switch(pt.isclose(vector, expected, atol=1e-6) | pt.isnan(expected), logp, -np.inf)

    def build_draw(self, rng: Variable, values: Tensors) -> tuple[Variable, Tensor]:
        draws = []
        for segment, _ in self._parts:
            rng, draw = segment.parameter.build_draw(
                rng, segment.get_settings(values), len(segment.selection)
            )
            draws.append(draw)
        return rng, self._assemble_vector(draws, values)

    def build_standard_distribution(self, values: Tensors) -> Tensor | None:
        (segment, _), *others = self._parts
        if isinstance(segment.parameter, DirichletLogOdds):
            return pm.Dirichlet.dist(np.full(len(self.free_codes), segment.parameter.concentration))
        is_plain = np.array_equal(self.free_codes, np.arange(len(self.free_codes))) and self.write is None
        is_plain &= segment.has_default_coordinates and not others
        return segment.build_distribution(values) if is_plain else None

    def _assemble_vector(self, free_values: Sequence[Tensor], values: Tensors) -> Tensor:
        base, is_free = pt.constant(np.where(self.free_codes < 0, self.fixed_values, 0)), self.free_codes >= 0
        if free_values:
            base = base[np.flatnonzero(is_free)].set(pt.concatenate([*free_values])[self.free_codes[is_free]])
        return self.write(base, values) if self.write else base

    @cached_property
    def _parts(self) -> list[tuple[FreeValues, slice]]:
        """The segments that are not empty, each with its slice of the free values."""
        ends = np.cumsum([len(segment.selection) for segment in self.segments]).tolist()
        pairs = zip(self.segments, ends, strict=True)
        return [(part, slice(end - len(part.selection), end)) for part, end in pairs if len(part.selection)]

    @cached_property
    def _first_indices(self) -> np.ndarray:
        codes, indices = np.unique(self.free_codes, return_index=True)
        return indices[codes >= 0]


def read_given_values(sources: Sequence[ParameterSource], values: Tensors) -> dict[str, Tensor]:
    """Return `GraphContext.given` for `sources` that each have one parameter."""
    return {
        source.segments[0].parameter.variable_name: source.read_base(values[source.name], values)
        for source in sources
    }
