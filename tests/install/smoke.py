"""The least that an installation must do, with no framework. Run it on 2 ranks."""

import numpy as np

import ringreduce as hvd

hvd.init()
assert hvd.size() == 2
np.testing.assert_array_equal(hvd.allreduce(np.arange(1000.0) + hvd.rank()), np.arange(1000.0) + 0.5)
