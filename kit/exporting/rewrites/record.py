"""What the result says about a rewrite."""

from dataclasses import dataclass, field

from kit.core.source import SourceLine


@dataclass
class Rewrite:
    kind: str  # such as "branch", "loop" or "operator"
    what: str
    why: str
    source: SourceLine | None = None
    approximate: bool = False
    limits: str = ""  # how it is approximate, or for which sizes it holds
    nodes: list[str] = field(default_factory=list)  # left empty, those that its line became

    def __str__(self) -> str:
        limits = f"It is approximate. {self.limits}" if self.approximate else self.limits
        return f"{self.what}, because {self.why}. {limits}".strip()
