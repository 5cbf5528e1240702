"""The course: its notebooks, exercises and practice mode. __init__.pyi lists its names."""

from kit.core.lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__)
