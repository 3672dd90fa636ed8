"""The cases of `ascend-attn check`, through each compiler and the emulator."""

import pytest
import torch

from ascend_attn.devices import gate
from ascend_attn.testing import emulate
from ascend_attn.tools import workloads

pytestmark = [pytest.mark.ascend, pytest.mark.emulated]
CASES = [case for suite in workloads.suites().values() for case in suite.cases()]
# The oldest compiler gets every fourth case of each op that it is not refused for.
SAMPLE = [
    case
    for suite in workloads.suites().values()
    if not suite.reads_cache
    for case in [*suite.cases()][::4]
]
RUNS = [(release, case) for release in ("1.2.0", "1.1.0") for case in CASES]


@pytest.mark.parametrize(("release", "case"), RUNS + [("1.0.0", case) for case in SAMPLE], ids=str)
def test_a_case_is_right(release, case):
    with emulate(compiler=release), gate.using(case.family):
        assert case.error(torch.device("cpu")) <= 1
