"""Sizes that are known only at run time.

While a function is traced, each extent of its arguments is a symbol with an example value. Comparing a symbol
answers from the example and records a guard; turning it into an `int` fixes it. The plan then serves every
later call whose sizes satisfy the guards, and whatever was not fixed reaches the kernels as an argument.

A plan for every size asks its questions of a `Case` instead, and follows both answers.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.graph.cases import Case


class Symbols:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.examples: dict[str, int] = {}
        self.known: dict[str, Size] = {}
        #: Each guard's text, and the comparison that it spells, if it is a single one.
        self.guards: dict[str, tuple[Size, str, Size] | None] = {}
        #: The function and operands of each atom that never falls as they rise.
        self.rising: dict[str, tuple[Callable[[Any, Any], Any], Size, Size]] = {}
        self.case: Case | None = None

    def new(self, example: int) -> Symbolic:
        self.names.append(f"s{len(self.names)}")
        return self.atom(self.names[-1], example)

    def atom(self, text: str, example: int) -> Symbolic:
        self.examples[text] = example
        return Symbolic(self, 1, (text,))

    @contextmanager
    def within(self, case: Case) -> Iterator[None]:
        """The case answers the comparisons that are made inside, and they record no guard."""
        self.case = case
        try:
            yield
        finally:
            self.case = None


def evaluator(names: Sequence[str], expression: str) -> Callable[..., Any]:
    """A function of the symbols. The expression is made only of their names, integers and operators."""
    function: Callable[..., Any] = eval(
        f"lambda {', '.join(names)}: {expression}", {"__builtins__": {"min": min, "max": max}}
    )
    return function


def guard_test(names: Sequence[str], guards: Iterable[str]) -> Callable[..., bool]:
    """A function of the symbols that says whether every guard holds."""
    return evaluator(names, " and ".join(guards) or "True")


def _comparison(spelling: str, opposite: str, compare: Callable[[int, int], bool]) -> Any:
    def method(self: Symbolic, other: Size) -> bool:
        if not isinstance(other, int | Symbolic):
            return compare(int(self), other)
        if same(self, other) or (is_fixed(self) and is_fixed(other)):
            return compare(example(self), example(other))
        if self.symbols.case is not None:
            return self.symbols.case.answer(self, spelling, other)
        holds = compare(example(self), example(other))
        relation = spelling if holds else opposite
        self.symbols.guards[f"{text(self)} {relation} {text(other)}"] = self, relation, other
        return holds

    return method


def _as_int(operation: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: operation(int(self), other)


class Symbolic:
    """A whole coefficient times atoms. An atom is a symbol, or the text of any other expression."""

    __slots__ = ("atoms", "coefficient", "spelling", "symbols", "valid_for")

    def __init__(self, symbols: Symbols, coefficient: int, atoms: tuple[str, ...]) -> None:
        self.symbols, self.coefficient, self.atoms = symbols, coefficient, atoms
        #: How much was known when it was found to be in its simplest form, and its text in that form.
        self.valid_for, self.spelling = -1, ""

    __lt__, __le__ = _comparison("<", ">=", operator.lt), _comparison("<=", ">", operator.le)
    __gt__, __ge__ = _comparison(">", "<=", operator.gt), _comparison(">=", "<", operator.ge)
    _equals = _comparison("==", "!=", operator.eq)
    __truediv__, __rtruediv__ = _as_int(operator.truediv), _as_int(lambda a, b: b / a)
    __pow__, __rpow__ = _as_int(operator.pow), _as_int(lambda a, b: b**a)

    def __eq__(self, other: object) -> bool:
        equal: bool = self._equals(other)
        if equal and isinstance(other, int | Symbolic) and self.symbols.case is None:
            self._learn(simplify(self), simplify(other))
        return equal

    def _learn(self, a: Size, b: Size) -> None:
        for unknown, value in ((b, a), (a, b)):
            if isinstance(unknown, Symbolic) and len(unknown.atoms) == 1:
                if isinstance(value, int):
                    self.symbols.known[unknown.atoms[0]] = value // unknown.coefficient
                    return
                if unknown.coefficient == 1 and unknown.atoms[0] not in value.atoms:
                    self.symbols.known[unknown.atoms[0]] = value
                    return

    def __index__(self) -> int:
        size = simplify(self)
        for atom in size.atoms if isinstance(size, Symbolic) else ():
            value = self.symbols.known[atom] = self.symbols.examples[atom]
            self.symbols.guards[f"{atom} == {value}"] = None
        return example(size)

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        return str(example(self))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Symbolic):
            return simplify(Symbolic(self.symbols, self.coefficient * other.coefficient, self.atoms + other.atoms))
        if isinstance(other, int):
            return simplify(self if other == 1 else Symbolic(self.symbols, self.coefficient * other, self.atoms))
        return int(self) * other

    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __add__(self, other: Any) -> Any:
        return self if same(other, 0) else _opaque("({} + {})", operator.add, self, other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        exact = quotient(self, other) if isinstance(other, int | Symbolic) else None
        return _opaque("(({}) // ({}))", operator.floordiv, self, other) if exact is None else exact

    def __rfloordiv__(self, other: Any) -> Any:
        return _opaque("(({}) // ({}))", operator.floordiv, other, self)

    def __mod__(self, other: Any) -> Any:
        return 0 if quotient(self, other) is not None else _opaque("(({}) % ({}))", operator.mod, self, other)

    def __rmod__(self, other: Any) -> Any:
        return _opaque("(({}) % ({}))", operator.mod, other, self)


Size = int | Symbolic
#: A size in code that does arithmetic on it.
Extent = Any


def simplify(size: Size) -> Size:
    """The size with everything that has been learnt so far put in."""
    if not isinstance(size, Symbolic) or size.valid_for == len(size.symbols.known):
        return size
    if size.spelling and size.symbols.known.keys().isdisjoint(size.atoms):
        size.valid_for = len(size.symbols.known)
        return size
    coefficient, atoms, pending = size.coefficient, [], list(size.atoms)
    while pending:
        atom = pending.pop()
        value = size.symbols.known.get(atom)
        if value is None:
            atoms.append(atom)
        elif isinstance(value, int):
            coefficient *= value
        else:
            coefficient *= value.coefficient
            pending += value.atoms
    if not atoms or not coefficient:
        return coefficient
    simplest = Symbolic(size.symbols, coefficient, tuple(sorted(atoms)))
    if simplest.atoms == size.atoms and coefficient == size.coefficient:
        simplest = size
    simplest.valid_for = len(size.symbols.known)
    simplest.spelling = " * ".join([str(coefficient)] * (coefficient != 1) + list(simplest.atoms))
    return simplest


def is_fixed(size: Size) -> bool:
    return isinstance(simplify(size), int)


def example(size: Size) -> int:
    """The value in the call being traced. It records no guard, so use it only for estimates and messages."""
    if isinstance(size, Symbolic):
        return size.coefficient * math.prod(size.symbols.examples[atom] for atom in size.atoms)
    return size


def text(size: Size) -> str:
    size = simplify(size) if type(size) is Symbolic else size
    return size.spelling if type(size) is Symbolic else str(size)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call that the plan serves. It records no guard."""
    return a is b or (a == b if type(a) is type(b) is int else text(a) == text(b))


def product(sizes: Iterable[Size]) -> Extent:
    return simplify(math.prod(sizes))


def quotient(a: Size, b: Size) -> Size | None:
    """a / b, if that is a whole number whatever the symbols are."""
    a, b = simplify(a), simplify(b)
    (top, above), (bottom, below) = (
        (s.coefficient, Counter(s.atoms)) if isinstance(s, Symbolic) else (s, Counter()) for s in (a, b)
    )
    if not bottom or top % bottom or below - above:
        return None
    return (
        simplify(Symbolic(a.symbols, top // bottom, tuple((above - below).elements())))
        if isinstance(a, Symbolic)
        else top // bottom
    )


def _opaque(template: str, compute: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if not (isinstance(a, int | Symbolic) and isinstance(b, int | Symbolic)):
        return compute(*(int(size) if isinstance(size, Symbolic) else size for size in (a, b)))
    free = [size for size in map(simplify, (a, b)) if isinstance(size, Symbolic)]
    value = compute(example(a), example(b))
    if not free:
        return value
    symbols, spelling = free[0].symbols, template.format(text(a), text(b))
    if compute in (operator.add, min, max):
        symbols.rising[spelling] = compute, simplify(a), simplify(b)
    return simplify(symbols.atom(spelling, value))


def ceil_div(a: Extent, b: Extent) -> Extent:
    exact = quotient(a, b)
    return (a + b - 1) // b if exact is None else exact


def least(a: Size, b: Size) -> Extent:
    return _opaque("min({}, {})", min, a, b)


def most(a: Size, b: Size) -> Extent:
    return _opaque("max({}, {})", max, a, b)


def size_class(size: Size, largest: int = 4096) -> int:
    """The power of two at or above the size, up to `largest`. The plan serves the whole class."""
    size = simplify(size)
    case = size.symbols.case if isinstance(size, Symbolic) else None
    bound = min(1 << int(max(case.range_of(size)[0] if case else example(size), 1) - 1).bit_length(), largest)
    if case and bound < largest:
        case.answer(size, "<=", bound)  # It divides a case that holds more than one class.
    elif not case and isinstance(size, Symbolic):
        low, high = f"{bound // 2} < " * (bound > 1), f" <= {bound}" * (bound < largest)
        size.symbols.guards[f"{low}{text(size)}{high}"] = None
    return bound


def power_dividing(size: Extent, largest: int) -> int:
    """The greatest power of two, up to `largest`, that divides the size.

    A case gives one that divides it in every call, since dividing by remainders too would multiply the kernels.
    """
    size = simplify(size)
    if isinstance(size, int):
        return math.gcd(size, largest)
    if size.symbols.case is not None:
        return math.gcd(size.coefficient, largest)
    return next(1 << bits for bits in range(largest.bit_length() - 1, -1, -1) if size % (1 << bits) == 0)
