"""A plan for every size takes, at each one, the launches that the plan for that size alone does."""

import itertools
import operator

import numpy as np
import pytest

import treadle
from treadle import Spec, Weight, ops
from treadle.graph.cases import Case, Undecided
from treadle.graph.signature import Signature
from treadle.graph.sizes import Symbols, evaluator, most, text


def layers(x, cache, *weights):
    """Two layers are alike, and the third differs only in a setting."""
    if x.shape[0] > 3 or x.shape[1] > 300 or cache.shape[1] > 5000:
        raise treadle.InputError("too large")
    for weight, causal in zip(weights, (True, True, False)):
        heads = ops.matmul(ops.rms_norm(x), weight).reshape(*x.shape[:2], 2, 32)
        x = x + ops.attention(heads, cache, cache, causal=causal).reshape(x.shape)
    return x


def arguments(batch, tokens, keys):
    return Spec((batch, tokens, 64), "f32"), Spec((batch, keys, 2, 32), "f16"), *[Weight("q4_0", (64, 64))] * 3


def launched(plan, given):
    """Each kernel with its blocks and its arguments. Where scratch lies is up to the plan."""
    numbers = Signature.of_specs(given, {}).numbers
    assert plan.serves(*numbers)
    sizes = plan.evaluate(*numbers)

    def pointed(place):
        if place and place.kind == "prepared":
            return plan.prepared[place.number]
        return "scratch" if place and place.kind == "scratch" else place

    return [
        (launch.schedule, sizes[launch.blocks], [(pointed(place), sizes[n]) for place, n in launch.arguments.values()])
        for launch in plan.launches
        if sizes[launch.blocks]
    ]


@pytest.mark.parametrize("target", ["host", "sm_90"])
def test_each_size_takes_its_own_route(target):
    by_class = treadle.op(layers)
    whole = by_class.for_every_size().plan(*arguments(1, 1, 1), target=target)
    assert len(whole.choices) < 3 * 2
    for sizes in [(1, 1, 1), (1, 1, 5000), (1, 2, 129), (3, 1, 1024), (2, 8, 8), (1, 17, 300), (3, 300, 1025)]:
        given = arguments(*sizes)
        assert launched(whole, given) == launched(by_class.plan(*given, target=target), given)


def test_a_case_answers_as_each_of_its_calls_would():
    rng, symbols = np.random.default_rng(0), Symbols()
    a, b = symbols.new(2), symbols.new(3)
    assert a >= 0 and b >= 0 and a <= 6 and b < 7
    sizes = [a, b, 3 * a, a * b, -2 * b, a + b, a - b, most(a, b), a % 4, *range(-2, 13)]
    relations = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
    spelt = {id(size): evaluator(symbols.names, text(size)) for size in sizes}
    for call in itertools.product(range(7), repeat=2):
        case, answered = Case.of_guards(symbols), 0
        for _ in range(30):
            x, compare, y = sizes[rng.integers(9)], relations[rng.integers(6)], sizes[rng.integers(len(sizes))]
            with symbols.within(case):
                try:
                    assert compare(x, y) == compare(spelt[id(x)](*call), spelt[id(y)](*call))
                    answered += 1
                except Undecided as split:
                    case = split.holding if evaluator(symbols.names, split.test)(*call) else split.failing
        assert answered
