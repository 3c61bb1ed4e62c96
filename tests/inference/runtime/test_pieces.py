"""Joining and reordering, against torch and plain Python."""

import random

import pytest
import torch

from lightning_rec.inference.runtime.pieces import by_feature, join, starts_of

AWKWARD = {
    "alike": lambda: [torch.rand(2, 3), torch.rand(0, 3), torch.rand(1, 3)],
    "a view from the middle of a storage": lambda: [torch.arange(9)[4:], torch.arange(3)],
    "strided": lambda: [torch.arange(3), torch.arange(9)[::2]],
    "transposed": lambda: [torch.rand(2, 2), torch.rand(2, 3).T],
    "expanded": lambda: [torch.rand(1, 2).expand(3, 2), torch.rand(1, 2)],
    "two types of one size": lambda: [torch.rand(2), torch.tensor([3, 4], dtype=torch.int32)],
    "two sizes of one type": lambda: [torch.tensor([1], dtype=torch.int32), torch.tensor([2**40])],
    "the two half types": lambda: [torch.rand(2).half(), torch.rand(2).bfloat16()],
    "booleans": lambda: [torch.tensor([True]), torch.tensor([False, True])],
    "lazily negated": lambda: [torch.rand(1), torch.tensor([1 + 2j]).conj().imag],
    "lazily conjugated": lambda: [torch.tensor([1 + 2j]).conj()] * 2,
    "no values": lambda: [torch.rand(2, 0), torch.rand(1, 0)],
    "no rows": lambda: [torch.rand(0), torch.rand(0)],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_join_gives_what_cat_does_in_memory_of_its_own(name):
    tensors = AWKWARD[name]()
    joined = join(tensors, torch.cat(tensors).dtype, "x")
    torch.testing.assert_close(joined, torch.cat(tensors), rtol=0, atol=0)
    assert not joined.numel() or joined.data_ptr() not in [tensor.data_ptr() for tensor in tensors]


def test_join_converts_each_tensor_on_its_own():
    count = torch.tensor([70_001])
    assert join([count, torch.ones(1).half()], torch.float32, "x").tolist() == [70_001, 1]
    assert join([count + 2**24, torch.ones(1)], torch.float64, "x").tolist() == [70_001 + 2**24, 1]
    with pytest.raises(ValueError, match="'x' has values that do not fit float16"):
        join([count, torch.ones(1)], torch.float16, "x")


@pytest.mark.parametrize("seed", range(40))
def test_bags_come_out_by_feature_then_request_then_sample(seed):
    draw = random.Random(seed)
    features, longest = draw.randint(1, 5), draw.choice([0, 1, 4, 30])
    requests = [
        [[[draw.randrange(100) for _ in range(draw.randint(0, longest))] for _ in range(size)] for _ in range(features)]
        for size in draw.choices([1, 1, 2, 7], k=draw.randint(1, 9))
    ]
    given = [bag for request in requests for bags in request for bag in bags]
    wanted = [bag for feature in range(features) for request in requests for bag in request[feature]]
    length_type = draw.choice([torch.int16, torch.int32, torch.int64])
    value_type = draw.choice([torch.int64, torch.float32, torch.float16])
    lengths, values = by_feature(
        "x",
        features,
        starts_of([len(request[0]) for request in requests]),
        starts_of([sum(len(bag) for bags in request for bag in bags) for request in requests]),
        torch.tensor([len(bag) for bag in given], dtype=length_type),
        torch.tensor([value for bag in given for value in bag], dtype=value_type),
    )
    assert (lengths.dtype, values.dtype, len(lengths)) == (length_type, value_type, features)
    assert lengths.flatten().tolist() == [len(bag) for bag in wanted]
    assert values.tolist() == [value for bag in wanted for value in bag]


@pytest.mark.parametrize(
    ("sample_starts", "id_starts", "lengths"),
    [
        ([0, 1, 2], [0, 2, 4], [2, 1, 0, 1]),
        ([0, 1, 2], [0, 2, 4], [-1, 3, 1, 1]),
        ([0, 1, 2], [0, 2, 4], [1, 1, 1, 0]),
        ([0, 1, 2], [0, 2, 4], [2**63 - 1, 2**63 - 1, 1, 1]),
    ],
)
def test_lengths_that_do_not_fit_are_refused(sample_starts, id_starts, lengths):
    with pytest.raises(ValueError, match="do not fit its 4 ids"):
        by_feature("x", 2, *map(torch.tensor, (sample_starts, id_starts, lengths)), torch.arange(4))
