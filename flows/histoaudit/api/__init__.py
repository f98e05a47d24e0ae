"""Python entry points, listed in __init__.pyi. Each loads when it is first used, so none pays for another's imports."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
