"""Lower bounds on a smoothed policy's value under observation attacks, from a dataset alone.

`__init__.pyi` lists the public names. Each loads on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
