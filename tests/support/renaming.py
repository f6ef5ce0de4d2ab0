"""Renames an attribute throughout a package as it is imported, as its next release might."""

import re
from importlib.machinery import SourceFileLoader


def rename(package, name):
    """Returns a list, which fills with the modules that had the name."""
    original, pattern, changed = SourceFileLoader.get_code, re.compile(rf"\b{name}\b"), []

    def get_code(loader, module):
        source = loader.get_source(module) if module.startswith(package) else ""
        if not pattern.search(source):
            return original(loader, module)
        changed.append(module)
        return compile(pattern.sub(f"{name}_v2", source), loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code
    return changed
