import operator
import os
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ringreduce.tensorflow as hvd
from ringreduce.dtypes import DTYPES
from ringreduce.tensorflow import _kernels, kernel
from ringreduce.tensorflow.internals import VERSION
from tests.tensorflow.modes import TF2, TRACED, needs_xla, run, traced

pytestmark = pytest.mark.usefixtures("job")
everywhere = pytest.mark.parametrize("mode", [*TF2, "v1"])


def data(rank, rows=7):
    return np.random.default_rng(rank).integers(-9, 9, (rows, 2)).astype(np.float32)


def everyone(rows=7):
    return np.stack([data(rank, rows) for rank in range(hvd.size())])


@everywhere
def test_allreduce(mode):
    def collectives(x):
        scaled = hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.5, postscale_factor=4)
        return [
            hvd.allreduce(x),
            scaled,
            hvd.allreduce(x, op=hvd.Max, name="the most!"),
            hvd.allreduce(x[:0]),
            x,
        ]

    mean, scaled, most, empty, untouched = run(mode, collectives, data(hvd.rank()))
    assert_allclose(mean, everyone().mean(0), rtol=1e-6)
    assert_array_equal(scaled, 2 * everyone().sum(0))
    assert_array_equal(most, everyone().max(0))
    assert empty.shape == (0, 2)
    assert_array_equal(untouched, data(hvd.rank()))


@everywhere
def test_every_dtype_in_one_group(mode):
    names = [name for name in DTYPES if name != "bool"]
    own = [np.full((2, 3), hvd.rank() + 1, tf.as_dtype(name).as_numpy_dtype) for name in names]
    results = run(mode, lambda *xs: hvd.grouped_allreduce(xs, op=hvd.Sum), *own, np.array(hvd.rank() == 1))
    assert [each.dtype.name for each in results] == [*names, "bool"]
    assert all((each == hvd.size() * (hvd.size() + 1) // 2).all() for each in results[:-1])
    assert results[-1]


@everywhere
def test_data_movement(mode):
    rank, size = hvd.rank(), hvd.size()

    def collectives(x, even):
        group = hvd.grouped_reducescatter([x, even], op=hvd.Sum)
        return [hvd.broadcast(x, 1), hvd.allgather(x), hvd.alltoall(even), hvd.reducescatter(x), group[1]]

    root, gathered, swapped, share, summed = run(mode, collectives, data(rank), data(rank, 2 * size))
    assert_array_equal(root, data(1))
    assert_array_equal(gathered, np.concatenate(everyone()))
    assert_array_equal(swapped, np.concatenate(everyone(2 * size)[:, 2 * rank : 2 * rank + 2]))
    assert_allclose(share, np.array_split(everyone().mean(0), size)[rank], rtol=1e-6)
    assert_array_equal(summed, everyone(2 * size).sum(0)[2 * rank : 2 * rank + 2])


@pytest.mark.parametrize("mode", ["eager", "function", "v1"])
def test_rows_may_differ(mode):
    rank, size = hvd.rank(), hvd.size()

    def collectives(x, outgoing, splits):
        return [hvd.grouped_allgather([x, tf.cast(x, tf.int64)])[1], *hvd.alltoall(outgoing, splits)]

    outgoing, splits = np.repeat(np.arange(size), rank) + 10 * rank, np.full(size, rank, np.int32)
    gathered, incoming, counts = run(mode, collectives, data(rank, rank), outgoing, splits)
    assert_array_equal(gathered, np.concatenate([data(each, each) for each in range(size)]))
    assert_array_equal(incoming, np.repeat(10 * np.arange(size) + rank, np.arange(size)))
    assert (counts.dtype, counts.tolist()) == (np.int32, list(range(size)))


@needs_xla
def test_xla_refuses_rows_that_differ():
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA fixes shapes"):
        run("xla", hvd.allgather, data(0, hvd.rank() + 1))


@pytest.mark.skipif(VERSION >= (2, 21), reason="this XLA is supported")
def test_an_unknown_xla_is_refused():
    with pytest.raises(NotImplementedError, match="jit_compile=False"):
        run("xla", hvd.allreduce, data(0))


def test_static_shapes():
    @tf.function(input_signature=[tf.TensorSpec([6, None, 3])])
    def collectives(x):
        return [
            hvd.allreduce(x),
            hvd.broadcast(x, 0),
            hvd.allgather(x),
            hvd.alltoall(x),
            hvd.reducescatter(x),
        ]

    shapes = [each.shape.as_list() for each in collectives.get_concrete_function().outputs]
    assert shapes == [[6, None, 3]] * 2 + [[None, None, 3]] * 3


def gradient_cases():
    """Each collective of x, and the gradient of the sum of its result times (rank + 1), as in Horovod."""
    rank, size = hvd.rank(), hvd.size()
    mean = (size + 1) / 2
    by_owner = np.repeat(np.arange(size) + 1.0, 2)[:, None]
    return [
        (hvd.allreduce, mean),
        (
            lambda x: hvd.grouped_allreduce([x, tf.constant(1)], op=hvd.Sum, prescale_factor=2)[0],
            2 * size * mean,
        ),
        (hvd.allgather, mean),
        (lambda x: hvd.broadcast(x, 1), mean * (rank == 1)),
        (hvd.alltoall, by_owner),
        (hvd.reducescatter, by_owner),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum), size * by_owner),
    ]


@everywhere
def test_gradients(mode):
    def gradients(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            losses = [tf.reduce_sum(collective(x)) * (hvd.rank() + 1) for collective, _ in gradient_cases()]
        return [tf.gradients(loss, x)[0] if mode == "v1" else tape.gradient(loss, x) for loss in losses]

    x = data(hvd.rank(), 2 * hvd.size())
    for gradient, (_, expected) in zip(run(mode, gradients, x), gradient_cases(), strict=True):
        assert_allclose(gradient, np.broadcast_to(expected, x.shape), rtol=1e-6)


@pytest.mark.parametrize("mode", TRACED)
def test_a_function_is_differentiated_from_outside(mode):
    inner = traced(mode, lambda x: hvd.allreduce(x, op=hvd.Sum))
    outer = traced(mode, lambda x, y: 2 * inner(x) + 3 * inner(y))
    x, y = tf.Variable([1.0]), tf.Variable([1.0])
    with tf.GradientTape() as tape:
        loss = outer(x + 0, y + 0)
    assert [float(each[0]) for each in tape.gradient(loss, [x, y])] == [2 * hvd.size(), 3 * hvd.size()]


def test_second_derivative():
    x = tf.Variable(2.0)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = hvd.allreduce(x) ** 3
        slope = inner.gradient(y, x)
    assert float(outer.gradient(slope, x)) == pytest.approx(12)


@everywhere
def test_indexed_slices(mode):
    def average(rows):
        slices = tf.IndexedSlices(rows, tf.range(tf.shape(rows)[0]) + hvd.rank(), tf.constant([9, 2]))
        result = hvd.allreduce(slices)
        assert isinstance(result, tf.IndexedSlices)
        return tf.convert_to_tensor(result)

    expected = np.zeros((9, 2))
    for rank in range(hvd.size()):
        expected[rank : 2 * rank + 1] += data(rank, rank + 1) / hvd.size()
    assert_allclose(run(mode, average, data(hvd.rank(), hvd.rank() + 1)), expected, atol=1e-6)


@everywhere
def test_compression_rounds_only_between_hosts_and_cannot_overflow(mode):
    def collectives(x):
        fp16 = {"compression": hvd.Compression.fp16, "op": hvd.Sum}
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = [hvd.allreduce(x, **fp16), hvd.reducescatter(x, **fp16)]
        return [*results, tape.gradient(results, x)]

    x = np.full(6000 * hvd.size(), 2**17 + 1, np.float32)
    total, share, gradient = run(mode, collectives, x)
    apart = hvd.local_size() < hvd.size()
    assert_array_equal(total, np.full(x.size, hvd.size() * (2**17 + (not apart)), np.float32), strict=True)
    assert_array_equal(share, np.full(6000, hvd.size() * 2**17 + (1 if apart else hvd.size())))
    assert_array_equal(gradient, 2 * hvd.size())


@everywhere
def test_a_subclass_of_a_compressor_has_its_methods_called(mode):
    class Doubling(hvd.Compression.fp16):
        @classmethod
        def decompress(cls, tensor, ctx):
            return 2 * super().decompress(tensor, ctx)

    result = run(mode, lambda x: hvd.allreduce(x, compression=Doubling), np.float32(1 + 2**-12))
    assert (result, result.dtype) == (2, np.float32)


@everywhere
def test_process_sets_and_queries(mode):
    ends = hvd.add_process_set([0, hvd.size() - 1] if hvd.size() > 2 else [0])

    def collectives(x):
        included = tf.equal(hvd.process_set_included_op(ends.process_set_id), 1)
        total = tf.cond(included, lambda: hvd.allreduce(x, op=hvd.Sum, process_set=ends), lambda: x)
        numbers = [
            hvd.size_op(ends.process_set_id),
            hvd.size_op(),
            hvd.rank_op(),
            hvd.process_set_included_op(99),
        ]
        return total, numbers

    total, numbers = run(mode, collectives, data(hvd.rank()))
    assert_array_equal(total, everyone()[ends.ranks].sum(0) if ends.included() else data(hvd.rank()))
    assert numbers == [ends.size(), hvd.size(), hvd.rank(), -2]
    hvd.remove_process_set(ends)


@pytest.mark.parametrize("mode", TF2)
def test_join(mode):
    average = traced(mode, lambda x: hvd.allreduce(x))
    results = [float(average(tf.constant(6.0))) for _ in range(hvd.rank())]
    last = traced(mode, lambda: hvd.join())()
    assert results == pytest.approx([6 * (hvd.size() - 1 - step) / hvd.size() for step in range(hvd.rank())])
    assert (last.dtype, int(last)) == (tf.int32, hvd.size() - 1)


@everywhere
def test_a_mismatch_names_the_line_and_leaves_the_job_usable(mode):
    def average(x):
        return hvd.allreduce(x)

    with pytest.raises(
        tf.errors.FailedPreconditionError,
        match=r"(?s)disagree on its shape\.\n +rank 0 [^\n]*check_ops\.py:\d+",
    ):
        run(mode, average, data(0, hvd.rank() + 1))
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"alltoall on rank {hvd.rank()}: 7 rows"):
        run(mode, hvd.alltoall, data(0))
    assert int(hvd.allreduce(1, op=hvd.Sum)) == hvd.size()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: hvd.allreduce(tf.constant("text")), TypeError, "dtype string is not supported"),
        (lambda: hvd.allreduce(1.0, op=17), ValueError, "op must be one of"),
        (lambda: hvd.allreduce(1.0, name=3), TypeError, "name must be a str"),
        (lambda: hvd.reducescatter(1.0), ValueError, "0-d tensor"),
        (lambda: hvd.broadcast(1.0, 99), tf.errors.InvalidArgumentError, "root_rank must be one of"),
        (lambda: hvd.allreduce(1.0, process_set=hvd.ProcessSet([0])), ValueError, "not registered"),
        (
            lambda: hvd.allreduce(tf.IndexedSlices(tf.ones([1]), [0]), op=hvd.Min),
            NotImplementedError,
            "summed",
        ),
        (lambda: hvd.broadcast_global_variables(0), RuntimeError, "broadcast_variables"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_v1_graph_matches_ops_by_name():
    def collectives(x):
        order = range(20) if hvd.rank() % 2 else reversed(range(20))
        return {n: hvd.allreduce(x * n, op=hvd.Sum, name=f"number{n}") for n in order}

    assert run("v1", collectives, np.array(1.0)) == {n: n * hvd.size() for n in range(20)}


@everywhere
def test_in_a_loop(mode):
    def loop(x):
        def body(step, total):
            return step + 1, total + hvd.allreduce(x * tf.cast(step, x.dtype), op=hvd.Sum) * tf.cast(
                step, x.dtype
            )

        return tf.while_loop(lambda step, _: step < 12, body, [0, x * 0])[1]

    assert run(mode, loop, np.array(1.0)) == hvd.size() * sum(step**2 for step in range(12))


@needs_xla
def test_xla_keeps_the_order_of_independent_calls():
    def collectives(x):
        slow = tf.linalg.matmul(x, x)[0, 0] * 0
        values = [n + (slow if n % hvd.size() == hvd.rank() else 0.0) for n in range(12)]
        return [hvd.allreduce(tf.constant(0.0) + value) for value in values]

    assert run("xla", collectives, np.ones((200, 200), np.float32)) == list(range(12))


def test_a_result_reuses_the_memory_of_an_input_that_nothing_else_needs():
    reused = []

    def spy(call):
        reused.extend(map(operator.eq, call.sources, call.targets))
        kernel.serve(call)

    _kernels.set_handler(spy)
    try:
        run("function", lambda x: hvd.grouped_allreduce([tf.exp(x), x]), data(0))
    finally:
        _kernels.set_handler(kernel.serve)
    assert reused == [True, False]


@pytest.mark.parametrize("mode", TF2)
def test_an_op_that_runs_again_takes_the_new_values_and_shapes(mode):
    total = traced(mode, lambda x: hvd.allreduce(x, op=hvd.Sum), input_signature=[tf.TensorSpec([None, 2])])
    for factor, rows in enumerate((7, 7, 3, 7)):
        assert_array_equal(
            total(tf.constant(factor * data(hvd.rank(), rows))), factor * everyone(rows).sum(0)
        )
    with pytest.raises(tf.errors.FailedPreconditionError, match="disagree on its shape"):
        total(tf.constant(data(0, 3 if hvd.rank() else 7)))


def test_tensorflows_threads_keep_their_python_state():
    local, kept = threading.local(), {}

    def spy(call):
        local.calls = getattr(local, "calls", 0) + 1
        kept[threading.get_ident()] = local.calls
        kernel.serve(call)

    _kernels.set_handler(spy)
    try:
        run("v1", lambda x: hvd.allreduce(hvd.allreduce(hvd.allreduce(x))), data(0))
    finally:
        _kernels.set_handler(kernel.serve)
    assert sum(kept.values()) == 3


def test_saved_model(tmp_path):
    module = tf.Module()
    module.total = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum), input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, str(tmp_path))
    assert float(tf.saved_model.load(str(tmp_path)).total(2.0)) == 2 * hvd.size()


def test_ctrl_c_is_raised_once_the_op_has_ended():
    if hvd.rank() == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            hvd.allreduce(1.0)
    else:
        time.sleep(1)
        assert float(hvd.allreduce(1.0)) == 1
    assert hvd.allgather_object(hvd.rank()) == list(range(hvd.size()))


@everywhere
def test_a_rank_that_leaves_is_an_error_and_not_a_hang(mode):
    if hvd.rank():
        with pytest.raises(tf.errors.UnknownError, match="rank 0 has exited"):
            run(mode, hvd.allreduce, data(0))
    hvd.shutdown()
    hvd.init()
    assert run(mode, hvd.allreduce, np.array(2.0)) == 2
