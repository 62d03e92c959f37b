"""Several parameters as one vector of the graph, so that their number does not change the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from bayesirt.parameters.graph import GraphContext, GraphDeclaration, Tensor
from bayesirt.parameters.independent import Independent
from bayesirt.parameters.specs import ParameterSpec


@dataclass(frozen=True, eq=False)
class ParameterStack:
    """The concatenation of `parameters`. Neighbours whose priors have the same form share a free variable."""

    name: str
    parameters: Sequence[Independent]
    #: Gives an empty stack a free variable of length 0, so that it has the same graph as others.
    default_spec: ParameterSpec

    @cached_property
    def segments(self) -> list[tuple[Independent, list[Independent]]]:
        """For each free variable, the merged parameter and its members."""
        if not self.parameters:
            settings = {name: np.empty(0) for name, _ in self.default_spec.prior.settings}
            empty = Independent.from_spec(
                self.name, self.default_spec, {}, np.empty(0), pd.Index([]), prior_settings=settings
            )
            return [(empty, [])]
        groups = groupby(self.parameters, lambda member: (member.prior.signature, member.prior.support))
        member_lists = [list(members) for _, members in groups]
        return [
            (self._merge_parameters(members, index), members) for index, members in enumerate(member_lists)
        ]

    def declare_values(
        self, declaration: GraphDeclaration, values: Mapping[Independent, np.ndarray | None]
    ) -> None:
        """Add the graph's inputs, and the initial values nearest to the `values` of each parameter."""
        for stacked_parameter, members in self.segments:
            initial = [
                member.compute_initial_values(values[member], declaration.with_priors) for member in members
            ]
            stacked_parameter.declare_coordinates(declaration, np.concatenate([np.empty(0), *initial]))

    def add_variable(self, context: GraphContext) -> Tensor:
        return concatenate_vectors(
            [stacked_parameter.add_variable(context) for stacked_parameter, _ in self.segments]
        )

    def _merge_parameters(self, members: Sequence[Independent], index: int) -> Independent:
        counts = [member.free_count for member in members]
        settings = {
            name: np.repeat([dict(member.prior.settings)[name] for member in members], counts)
            for name, _ in members[0].prior.settings
        }
        return replace(
            members[0],
            name=self.name,
            fixed_values=np.concatenate([member.fixed_values for member in members]),
            labels=members[0].labels.append([member.labels for member in members[1:]]),
            suffix=f"_{index + 1}" * (index > 0),
            prior_settings=settings,
        )


def concatenate_vectors(vectors: Sequence[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else pt.concatenate(list(vectors))
