"""pcjax shows how 3D point-cloud classifiers fail.

The names in `__init__.pyi` load on first use, so that the command line can answer
`--help`, and choose its devices, before JAX starts. Importing pcjax changes no JAX
setting.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
