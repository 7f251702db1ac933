"""Small sets of combinations in which every pair of values meets."""

from collections.abc import Collection, Sequence
from itertools import combinations, product


def covering(counts: Sequence[int], pairs: Collection[tuple[int, int]] | None = None) -> list[tuple[int, ...]]:
    """Rows that choose a value for each factor, where factor i has `counts[i]` values.

    Every value appears, and so does every pair of values of each of `pairs` of factors (by default, of all).
    The search is greedy and has no randomness, so every worker finds the same rows.
    """
    factors = range(len(counts))
    wanted = combinations(factors, 2) if pairs is None else pairs
    missing = {((a, x), (b, y)) for a, b in wanted for x, y in product(range(counts[a]), range(counts[b]))}
    missing |= {((a, x), (a, x)) for a in factors for x in range(counts[a])}
    order = sorted(missing, key=lambda pair: (-counts[pair[0][0]] * counts[pair[1][0]] * (pair[0] != pair[1]), pair))
    rows: list[tuple[int, ...]] = []
    for seed in order:
        if seed not in missing:
            continue
        row = dict(seed)
        for factor in factors:
            if factor not in row:
                # Ties go round, so that values which no pair asks for are spread too.
                turn = len(rows) + len(rows) // counts[factor] * (factor % 2)
                values = [(turn + step) % counts[factor] for step in range(counts[factor])]
                row[factor] = max(values, key=lambda value: len(_met((factor, value), row) & missing))
        missing -= {pair for choice in row.items() for pair in _met(choice, row)}
        rows.append(tuple(row[factor] for factor in factors))
    return rows


Choice = tuple[int, int]


def _met(choice: Choice, row: dict[int, int]) -> set[tuple[Choice, Choice]]:
    return {(min(choice, other), max(choice, other)) for other in (choice, *row.items())}
