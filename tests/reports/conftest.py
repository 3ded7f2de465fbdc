from dataclasses import replace

import numpy as np
import pytest

import parity

ODD = "</script><img src=x onerror=alert(1)> a|b `c` *d* [e](f) @g &amp; \x1b[31m\x00\n# h ]]>"


@pytest.fixture(scope="session")
def odd_results(tmp_path_factory):
    """A run whose kernel names, error messages and baseline reasons are full of markup."""

    def faulty(x):
        return np.where(x == 3, 4, np.maximum(x, 0))

    def raises(x):
        raise ValueError(ODD)

    faulty.__name__, raises.__name__ = ODD, f"2 {ODD}"
    path = tmp_path_factory.mktemp("odd") / "<b>known"
    parity.check(faulty, "relu", save_baseline=path)
    path.write_text(
        path.read_text().replace("  # ", "  # <i>x</i> https://example.org/1 javascript:f() ")
    )
    return parity.check([faulty, raises], ["relu", "relu6"], baseline=path)


@pytest.fixture(scope="session")
def vast_results(odd_results):
    """Thousands of failing cells, with the longest of names."""
    (result,) = parity.check(np.tanh, "gelu", direction="forward").results
    copies = (
        replace(
            result,
            backend="<" * 60 + str(n % 8),
            cell=replace(result.cell, activation=f"elu:alpha={n // 8}"),
        )
        for n in range(3000)
    )
    return replace(odd_results, results=tuple(copies), baseline=None)
