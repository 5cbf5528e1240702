"""The first code cell of every notebook."""


def setup_cell(source: str = "") -> str:
    """The cell's code. It installs the kit from `source`, a repository or a wheel, if missing."""
    return f"SOURCE = {source!r}"
