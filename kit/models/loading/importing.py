"""Importing the user's own modules as they are on disk now, and not as Python remembers them."""

import importlib
import linecache
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

import psutil

from kit.core.files import Stamp, stamp_of
from kit.core.source import is_model_code

_SEEN: WeakKeyDictionary[ModuleType, Stamp] = WeakKeyDictionary()  # by earlier loads
_SET_ASIDE: Stamp = ()  # for a module that no later load may use


@contextmanager
def importable(folders: Sequence[Path]) -> Iterator[None]:
    hidden = _outdated(folders)
    for name, module in hidden.items():
        _hide(name, module)
    path, before = list(sys.path), dict(sys.modules)
    sys.path[:0] = map(str, folders)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = path
        for name, (module, file) in _users_modules().items():
            if before.get(name) is not module or _is_imported_from(folders, name, file):
                _SEEN.setdefault(module, stamp_of(file))
        # The user's other code may still need what this load didn't import again.
        for name in sorted(hidden.keys() - sys.modules.keys()):
            sys.modules[name], _SEEN[hidden[name]] = hidden[name], _SET_ASIDE
            package, _, child = name.rpartition(".")
            if package in sys.modules:
                setattr(sys.modules[package], child, hidden[name])


def imported_files() -> list[Path]:
    """The user's own Python files that loading has used."""
    return [file for module, file in _users_modules().values() if module in _SEEN]


def _outdated(folders: Sequence[Path]) -> dict[str, ModuleType]:
    """All go together, since one that is unchanged may hold a class of one that was edited."""
    started, own, aside, outdated = psutil.Process().create_time(), {}, {}, False
    for name, (module, file) in _users_modules().items():
        here, top = _is_imported_from(folders, name, file), name.partition(".")[0]
        if _SEEN.get(module) == _SET_ASIDE:
            aside[name] = module
        elif module in _SEEN:
            # Two projects may each have a module of this name.
            hides = not here and any((f / p).exists() for f in folders for p in (top, f"{top}.py"))
            outdated |= hides or _SEEN[module] != stamp_of(file)
        elif here:  # the user imported it, at some time since Python started
            outdated |= not file.exists() or file.stat().st_mtime > started
        else:
            continue
        own[name] = module
    return own if outdated else aside


def _hide(name: str, module: ModuleType) -> None:
    linecache.checkcache(module.__file__)
    # Compiled code is checked only by size and second, which a quick edit leaves alike.
    with suppress(OSError):
        Path(cache_from_source(str(module.__file__))).unlink()
    del sys.modules[name]
    package, _, child = name.rpartition(".")
    if getattr(sys.modules.get(package), child, None) is module:  # it would still hand that out
        delattr(sys.modules[package], child)


def _users_modules() -> dict[str, tuple[ModuleType, Path]]:
    """Those that aren't installed packages, each with its source."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        own = isinstance(file, str) and file.endswith(".py") and "-packages" not in file
        if own and name.partition(".")[0] not in ("kit", "__main__") and is_model_code(file):
            found[name] = module, Path(str(file))
    return found


def _is_imported_from(folders: Sequence[Path], name: str, file: Path) -> bool:
    homes = (folder.absolute().joinpath(*name.split(".")) for folder in folders)
    return any(file in (home / "__init__.py", Path(f"{home}.py")) for home in homes)
