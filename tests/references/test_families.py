"""With no tolerance given, sound kernels pass and faulty ones fail."""

import pytest
from fused_kernels import FAMILIES

import parity

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_search")]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kernel_of_a_family_gets_its_verdict(family):
    reference, example, sound, faulty = FAMILIES[family]
    found = parity.check([*sound.values(), *faulty.values()], reference=reference, inputs=example)
    backends = dict.fromkeys(result.backend for result in found.results)
    outcomes = ({found.outcome(r) for r in found.results if r.backend == one} for one in backends)
    verdicts = dict(
        zip([*sound, *faulty], (own - {"passed", "tolerated"} for own in outcomes), strict=True)
    )
    assert verdicts == {name: set() for name in sound} | {name: {"failed"} for name in faulty}
