"""Our jagged ops against FBGEMM's CPU ops: as functions on the CPU, and through the dispatcher on a GPU."""

import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

from lightning_rec.cuda_ext import jagged

torchrec = pytest.importorskip("torchrec")
fbgemm = torch.ops.fbgemm
SEEDS = range(20)


def moved(values, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ours(request):
    def call(name, *arguments):
        if request.param == "cpu":
            return getattr(jagged, name.removesuffix("_split"))(*arguments)
        jagged.register()
        return moved(getattr(fbgemm, name)(*moved(arguments, "cuda")), "cpu")

    return call


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def agree(ours, name, *arguments):
    same(ours(name, *arguments), getattr(fbgemm, name)(*arguments))


def draw(seed):
    """Lengths as [features, batch], ids, and weights or None."""
    random.seed(seed)
    torch.manual_seed(seed)
    dtype = random.choice((torch.int32, torch.int64))
    lengths = torch.randint(random.choice((1, 2, 6)), (random.randint(1, 5), random.randint(1, 7)), dtype=dtype)
    ids = torch.randint(60, (int(lengths.sum()),), dtype=dtype)
    return lengths, ids, random.choice((None, torch.randn(len(ids))))


def test_sums_and_permutations_of_lengths(ours):
    agree(ours, "asynchronous_complete_cumsum", torch.zeros(0, dtype=torch.int32))
    for seed in SEEDS:
        lengths, _, _ = draw(seed)
        flat, order = lengths.flatten(), torch.randperm(lengths.numel(), dtype=lengths.dtype)
        agree(ours, "asynchronous_complete_cumsum", lengths)
        agree(ours, "asynchronous_complete_cumsum", flat)
        agree(ours, "invert_permute", order)
        cuts = torch.tensor([0, random.randint(0, len(lengths)), len(lengths)], dtype=torch.int32)
        agree(ours, "segment_sum_csr", lengths.shape[1], cuts, flat)
        offsets = fbgemm.asynchronous_complete_cumsum(flat), fbgemm.asynchronous_complete_cumsum(flat[order])
        agree(ours, "expand_into_jagged_permute", order, *offsets, int(flat.sum()))


def test_permuting_features_and_bags_may_drop_or_repeat_them(ours):
    for seed in SEEDS:
        lengths, ids, weights = draw(seed)
        flat = lengths.flatten()
        features = torch.randint(len(lengths), (random.randint(1, 6),), dtype=torch.int32)
        size = random.choice((None, int(lengths[features].sum())))
        agree(ours, "permute_2D_sparse_data", features, lengths, ids, weights, size)
        agree(ours, "permute_2D_sparse_data_input1D", features, flat, ids, lengths.shape[1], weights, size)
        bags = torch.randint(len(flat), (random.randint(1, 9),), dtype=torch.int32)
        agree(ours, "permute_1D_sparse_data", bags, flat, ids, weights)
        # FBGEMM has no CPU form of this op. TorchRec uses it where the CPU uses permute_1D_sparse_data.
        new_lengths, *rest = fbgemm.permute_1D_sparse_data(bags, flat, ids, weights)
        offsets = fbgemm.asynchronous_complete_cumsum(flat)
        selected = ours("keyed_jagged_index_select_dim1", ids, flat, offsets, bags, len(flat), weights)
        same(selected[:2], [rest[0], new_lengths])
        if weights is not None:
            same(selected[2], rest[1])


def test_bucketizing_by_blocks_of_rows(ours):
    for seed in SEEDS:
        lengths, ids, weights = draw(seed)
        blocks = torch.randint(1, 40, (len(lengths),), dtype=ids.dtype)
        flags = seed % 2 == 0, seed % 3 == 0
        arguments = lengths.flatten(), ids, *flags, blocks, random.randint(1, 4), weights
        agree(ours, "block_bucketize_sparse_features", *arguments)
        agree(ours, "block_bucketize_sparse_features", *arguments, None, -1, None, True)
        batches = torch.tensor([1] * (len(lengths) - 1) + [lengths.numel() - len(lengths) + 1], dtype=ids.dtype)
        agree(ours, "block_bucketize_sparse_features", *arguments, batches, int(batches.max()))


@pytest.mark.parametrize("name", ["permute_pooled_embs_auto_grad", "permute_pooled_embs_auto_grad_split"])
def test_permuting_pooled_columns_and_their_gradient(ours, name):
    widths, order = torch.tensor([4, 1, 10, 8]), torch.tensor([2, 0, 3, 1])
    offsets = [fbgemm.asynchronous_complete_cumsum(each) for each in (widths, widths[order])]
    pooled, grad = torch.randn(5, 23, requires_grad=True), torch.randn(5, 23)
    arguments = pooled, offsets[0], order, offsets[1], order.argsort()
    actual, expected = ours(name, *arguments), getattr(fbgemm, name)(*arguments)
    same(actual, expected)
    same(torch.autograd.grad(actual, pooled, grad), torch.autograd.grad(expected, pooled, grad))


def test_regrouping_keyed_tensors(ours):
    pooled = [torch.randn(3, 7), torch.randn(3, 4)]
    names = [["a", "b"], ["c"]], [[2, 5], [4]], [["c", "a"], ["b", "a"]]
    plan = ours("kt_regroup_arguments", pooled[0], *names)
    same(ours("permute_multi_embedding", pooled, *plan), fbgemm.regroup_keyed_tensor(pooled, *names))
    agree(ours, "regroup_keyed_tensor", pooled, *names)


def test_padding_sequences_and_their_gradient(ours):
    for seed in SEEDS:
        lengths, ids, _ = draw(seed)
        offsets = [fbgemm.asynchronous_complete_cumsum(lengths.flatten())]
        agree(ours, "jagged_to_padded_dense_forward", ids, offsets, [3], 7.0)
        agree(ours, "jagged_to_padded_dense_forward", torch.randn(len(ids), 4), offsets, [3], 0.0)
        agree(ours, "jagged_to_padded_dense_backward", torch.randn(lengths.numel(), 3, 4), offsets, len(ids))


def test_lengths_that_overrun_the_ids_read_nothing_out_of_bounds():
    order, lengths = torch.tensor([1, 0]), torch.tensor([[2], [9]])
    assert jagged.permute_2D_sparse_data(order, lengths, torch.arange(3), None, 11)[1].max() == 2


def test_registering_twice_leaves_every_op_with_a_cuda_kernel(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    jagged.register()
    jagged.register()
    for name in [function.__name__ for function in jagged._PLAIN] + list(jagged._DIFFERENTIABLE):
        assert getattr(fbgemm, name).default.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA), name


@pytest.mark.gpu
def test_torchrec_containers_give_on_the_gpu_what_they_give_on_the_cpu():
    jagged.register()

    def use(device):
        ids, lengths = torch.arange(9, device=device), torch.tensor([2, 0, 1, 3, 0, 3], device=device)
        even = torchrec.KeyedJaggedTensor(["a", "b", "c"], ids, ids / 2, lengths)
        uneven = torchrec.KeyedJaggedTensor(
            ["a", "b", "c"], ids, ids / 2, lengths, stride_per_key_per_rank=[[1], [3], [2]]
        )
        parts = [even.permute([2, 0]), uneven.permute([1, 2, 0]), *even.split([1, 2]), even.to_dict()["b"]]
        pooled = torch.arange(21.0, device=device).view(3, 7).requires_grad_()
        keyed = torchrec.KeyedTensor(["a", "b", "c"], [2, 4, 1], pooled)
        outputs = [
            *torchrec.KeyedTensor.regroup([keyed], [["c", "a"], ["b"]]),
            *torchrec.sparse.jagged_tensor.regroup_kts([keyed], [["c", "a"], ["b", "a"]]),
            torchrec.JaggedTensor(pooled, lengths=lengths[:3]).to_padded_dense(2),
        ]
        grads = torch.autograd.grad(sum(output.square().sum() for output in outputs), pooled)
        return [(part.values(), part.weights(), part.offsets()) for part in parts], outputs, grads

    same(moved(use("cuda"), "cpu"), use("cpu"))
