"""What a route table decided, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rejection:
    family: str
    kernels: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Route:
    table: str
    problem: Any
    family: str
    #: The edges of the path, in order, and the configuration of each one's kernel.
    kernels: tuple[str, ...]
    settings: tuple[Any, ...]
    #: The cost model's estimate.
    seconds: float
    rejected: tuple[Rejection, ...]
    #: Every family that the table has.
    families: tuple[str, ...]
    #: The file of tuned routes that chose it, and what that file says of the problem.
    tuned: str | None = None
    note: str = ""

    def setting(self, kernel: str) -> Any:
        return self.settings[self.kernels.index(kernel)]

    def explain(self) -> str:
        lines = [f"{self.table} {self.problem}", f"chosen: {self.family}, estimated at {self.seconds * 1e6:.1f} us"]
        lines += [f"  {name}{f': {setting}' if setting else ''}" for name, setting in zip(self.kernels, self.settings)]
        lines += [self.note] * bool(self.note) + ["rejected:"] * bool(self.rejected)
        lines += [f"  {lost.family} ({' > '.join(lost.kernels)}): {lost.reason}" for lost in self.rejected]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        return {
            "problem": str(self.problem),
            "family": self.family,
            "kernels": list(self.kernels),
            "settings": [str(setting or "") for setting in self.settings],
            "estimated_seconds": self.seconds,
            "tuned": self.tuned,
            "rejected": [{"family": r.family, "kernels": list(r.kernels), "reason": r.reason} for r in self.rejected],
        }
