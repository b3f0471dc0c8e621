"""The learners that train denoisers, by the NAME under which checkpoints record them."""

from offline_agents.registry import Registry

LEARNERS = Registry(
    "denoiser", denoiser="tracker:Tracker", dmbp="dmbp:DMBP", memoryless="memoryless:Memoryless"
)
