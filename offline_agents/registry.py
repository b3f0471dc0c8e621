"""Registries of agents, attacks and readers. Listing their names does not import JAX."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any


class Registry(Mapping[str, Any]):
    """Maps each name to a "module" or "module:attribute" of `package`, imported on lookup."""

    def __init__(self, package: str, **paths: str):
        self._package, self._paths = package, paths

    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(f"{self._package}.{self._paths[name]}")

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


# Checkpoints store these names. "discrete_NAME" is the variant of NAME for discrete actions.
AGENTS = Registry(
    "offline_agents.agents",
    bcq="bcq:BCQ",
    bc="bc:BC",
    cql="cql:CQL",
    td3_bc="td3_bc:TD3BC",
    diffusion_ql="diffusion_ql:DiffusionQL",
    rorl="rorl:RORL",
    discrete_bc="bc:DiscreteBC",
    discrete_bcq="discrete_bcq:DiscreteBCQ",
    discrete_cql="discrete_cql:DiscreteCQL",
)

DYNAMICS_MODELS = Registry("offline_agents.dynamics", dynamics="learner:Dynamics")

ATTACKS = Registry(
    "offline_agents",
    gaussian="attacks:Gaussian",
    uniform="attacks:Uniform",
    mad="attacks:MAD",
    minq="attacks:MinQ",
    mask="attacks:Mask",
)

# The first reader whose `recognises(path)` is true is used. The fallback is the HDF5 reader.
READERS = Registry(
    "offline_agents.datasets.readers",
    minari="minari",
    rlds="rlds",
    npz="npz",
    csv="delimited",
    parquet="parquet",
)
