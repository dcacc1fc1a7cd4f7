"""What compression saves, counted at a host's network interface."""

import pytest

from tests.cluster.tools import LAYOUT
from tests.launcher.tools import python, reports

COUNT = """
    import numpy as np
    import ringreduce as hvd

    hvd.init()

    def sent():
        hvd.barrier()
        return int(open("/sys/class/net/eth0/statistics/tx_bytes").read())

    def cost(collective, compression):
        before = sent()
        result = collective(values, compression=compression)
        assert abs(result - 1 / 3).max() < 0.01
        return sent() - before

    values, options = np.full(1_000_003, 1 / 3, "float32"), hvd.Compression
    report([
        cost(collective, compression) / cost(collective, options.none)
        for collective in (hvd.allreduce, hvd.reducescatter)
        for compression in (options.fp16, options.bf16)
    ])
"""


@pytest.mark.parametrize("layout", ["host1,host2", LAYOUT], ids=["ring", "hierarchical"])
def test_16_bits_halve_the_bytes_between_hosts(cluster, layout):
    shares = reports(cluster.run(["ringrun", "-H", layout, *python(COUNT)]))
    assert shares[0] == pytest.approx([0.5] * 4, abs=0.03)
