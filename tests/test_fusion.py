from ringreduce.coordinator.fusion import fuse
from ringreduce.coordinator.request import Request
from ringreduce.coordinator.signature import Signature, TensorType


def batches(threshold, *described):
    requests = []
    for index, (length, dtype, op, fusable) in enumerate(described):
        requests.append(Request())
        requests[-1].signature = Signature(
            "allreduce", (TensorType(dtype, (length,), "cpu"),), op, fusable=fusable
        )
        requests[-1].result = index
    return [[request.result for request in batch] for batch in fuse(requests, threshold)]


def test_a_batch_stays_within_the_threshold_unless_it_is_one_request():
    lengths = [4, 6, 1, 50, 1, 1]
    assert batches(10, *[(length, "int8", "Sum", True) for length in lengths]) == [[0, 1], [2], [3], [4, 5]]


def test_only_requests_of_one_kind_are_fused():
    usual = 1, "int8", "Sum", True
    odd_ones = (1, "uint8", "Sum", True), (1, "int8", "Max", True), (1, "int8", "Sum", False)
    assert batches(100, usual, *odd_ones, usual) == [[0, 4], [1], [2], [3]]


def test_a_threshold_of_zero_turns_fusion_off():
    assert batches(0, *[(0, "int8", "Sum", True)] * 2) == [[0], [1]]
