"""What is known of the sizes in one branch of a plan for every size, and the comparisons that this settles."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from treadle.graph.sizes import Size, Symbolic, Symbols, simplify, text

Range = tuple[float, float]
_ANY: Range = -math.inf, math.inf
_OPPOSITES = {">": "<=", ">=": "<", "!=": "=="}


class Undecided(Exception):
    """A test holds in some of a case's calls, and fails in the rest."""

    def __init__(self, test: str, holding: Case, failing: Case) -> None:
        self.test, self.holding, self.failing = test, holding, failing


@dataclass(frozen=True)
class Case:
    """Some of the calls that a plan serves. One that no call can meet may go unnoticed, which only wastes work."""

    #: The least and the greatest value of products of atoms.
    ranges: dict[tuple[str, ...], Range] = field(default_factory=dict)
    #: The results of tests that no range can hold.
    tests: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of_guards(cls, symbols: Symbols) -> Case:
        """Every call that meets the guards."""
        case = cls()
        for guard in filter(None, symbols.guards.values()):
            try:
                case.answer(*guard)
            except Undecided as split:
                case = split.holding
        return case

    def range_of(self, size: Size) -> Range:
        """Of a size that has been simplified."""
        if isinstance(size, int):
            return size, size
        low, high = (size.coefficient * end for end in self._product_range(size))
        return (low, high) if size.coefficient > 0 else (high, low)

    def _product_range(self, size: Symbolic) -> Range:
        """Without the coefficient."""
        low, high = _ANY
        if len(size.atoms) > 1:
            lows, highs = zip(*(self._product_range(Symbolic(size.symbols, 1, (atom,))) for atom in size.atoms))
            if min(lows) >= 0:
                low, high = math.prod(lows), math.prod(highs) if all(highs) else 0
        elif size.atoms[0] in size.symbols.rising:
            compute, a, b = size.symbols.rising[size.atoms[0]]
            low, high = map(compute, self.range_of(a), self.range_of(b))
        own_low, own_high = self.ranges.get(size.atoms, _ANY)
        return max(low, own_low), min(high, own_high)

    def answer(self, a: Size, relation: str, b: Size) -> bool:
        """The result of a comparison in all of its calls. It raises `Undecided` if they differ."""
        if relation in _OPPOSITES:
            try:
                return not self.answer(a, _OPPOSITES[relation], b)
            except Undecided as split:
                raise Undecided(f"not {split.test}", split.failing, split.holding) from None
        a, b = simplify(a), simplify(b)
        (low, high), (other_low, other_high), gap = self.range_of(a), self.range_of(b), relation == "<"
        if low + gap > other_high or (relation == "==" and high < other_low):
            return False
        if high + gap <= other_low and (relation != "==" or low >= other_high):
            return True
        test = f"{text(a)} {relation} {text(b)}"
        if relation != "==" and isinstance(a, Symbolic) and a.coefficient > 0 and isinstance(b, int):
            (low, high), edge = self._product_range(a), (b - gap) // a.coefficient
            parts = (low, edge), (edge + 1, high)
            raise Undecided(test, *(replace(self, ranges=self.ranges | {a.atoms: part}) for part in parts))
        if test not in self.tests:
            raise Undecided(test, *(replace(self, tests=self.tests | {test: holds}) for holds in (True, False)))
        return self.tests[test]
