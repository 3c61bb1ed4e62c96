"""Tables of raw ids with no Trainer, on the host kernels and on the emulated CUDA ones."""

import copy
import pickle
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_rec._common import devices
from lightning_rec.cuda_ext.runtime import driver
from lightning_rec.nn import DynamicEmbedding, DynamicEmbeddingBag
from lightning_rec.retrieval import softmax_loss, top_k
from tests.nn.dictionary import AWKWARD


@pytest.fixture(params=["host", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch, emulator):
    if request.param == "emulated":
        monkeypatch.setattr(devices, "runs_ahead", lambda device: True)
        monkeypatch.setattr(devices, "Download", lambda tensor: None)
        monkeypatch.setattr(driver, "launch", emulator.launch)
    return "cuda" if request.param == "gpu" else "cpu"


def made(*args, kind=DynamicEmbedding, seed=0, **options):
    torch.manual_seed(seed)
    return kind(*args, **options)


def peek(table, ids):
    with torch.no_grad():
        return table(ids.to(table.weight.device)).cpu()


@pytest.mark.parametrize(("min_count", "max_rows"), [(1, 2000), (3, 2000), (1, 150), (2, 67)])
@pytest.mark.filterwarnings("ignore:.*is full")
def test_ids_get_rows_as_a_dict_gives_them(device, min_count, max_rows):
    table, counts, admitted = made(max_rows, 3, min_count, device=device), Counter(), []
    vectors = made(2000, 3)(AWKWARD).detach()
    assert len(vectors.unique(dim=0)) == len(AWKWARD)
    for size in (0, 1, 300, 40, 300):
        places = (torch.rand(size) ** 2 * len(AWKWARD)).long()
        counts.update(AWKWARD[places].tolist())
        admitted += sorted(i for i, n in counts.items() if n >= min_count and i not in admitted)
        del admitted[max_rows:]
        expected = vectors * torch.isin(AWKWARD, torch.tensor(admitted, dtype=torch.int64))[:, None]
        assert torch.equal(table(AWKWARD[places].to(device)).cpu(), expected[places])
        assert torch.equal(peek(table, AWKWARD), expected)
        assert table.ids.tolist() == admitted


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_first_vectors_are_near_normal_and_follow_the_seed_and_the_id_alone(device, dtype):
    ids = torch.arange(300)
    vectors = made(300, 64, init_std=0.01)(ids).detach()
    assert abs(vectors.mean()) < 3e-4
    assert vectors.std() == pytest.approx(0.01, rel=0.02)
    assert abs(torch.corrcoef(vectors.T).fill_diagonal_(0)).max() < 0.25
    other = made(999, 64, init_std=0.01, dtype=dtype, device=device)(ids.flip(0).int().to(device)).flip(0).cpu()
    torch.testing.assert_close(other.double(), vectors.double(), rtol=torch.finfo(dtype).eps / 2, atol=3e-8)
    assert not torch.equal(made(300, 64, init_std=0.01, seed=1)(ids), vectors)


def test_counting_starts_afresh_when_its_room_runs_out(device):
    table = made(50, 2, min_count=3, max_counted=4, device=device)
    for ids, admitted in ([1, 1, 2, 2, 3], []), ([4, 1], [1]), ([5, 3], [1]), ([2, 3], [1, 3]), ([2, 2], [1, 3, 2]):
        table(torch.tensor(ids, device=device))
        assert table.ids.tolist() == admitted


def test_only_training_counts():
    table, ids = made(9, 2, min_count=2), torch.tensor([5])
    peek(table, ids), table.eval()(ids), table.train().requires_grad_(False)(ids)
    checkpoint(lambda: table.requires_grad_()(ids).exp(), use_reentrant=False).sum().backward()
    assert table.rows_used == 0
    assert table(ids).all()


def test_a_full_table_says_so_once_with_the_count_and_the_remedy():
    table = made(3, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        table(torch.arange(3)), table(torch.arange(8)), table(torch.arange(9))
    (message,) = (str(warning.message) for warning in caught)
    assert "all 3 rows are taken, and 5 new ids" in message
    assert "larger max_rows" in message


def test_an_initializer_has_no_effect_and_is_reported():
    table = made(9, 2)
    nn.init.normal_(table.weight)
    with pytest.warns(UserWarning, match="init_std"):
        assert not peek(table, torch.tensor([4])).any()


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("last", [False, True])
def test_bags_count_unknown_ids_as_zeros(mode, last):
    bag = made(9, 3, 2, mode, kind=DynamicEmbeddingBag, include_last_offset=last)
    ids, offsets = torch.tensor([7, -1, 7, 5, -1, 6]), torch.tensor([0, 0, 4, 6][: 3 + last]).int()
    rows = made(9, 3, 2)(ids).detach()
    pool = torch.sum if mode == "sum" else torch.mean
    torch.testing.assert_close(bag(ids, offsets), torch.stack([0 * rows[0], pool(rows[:4], 0), pool(rows[4:], 0)]))
    torch.testing.assert_close(bag.eval()(ids.view(2, 3)), pool(rows.view(2, 3, 3), 1))
    bag(ids, offsets).sum().backward()
    assert int(bag.weight.grad.any(dim=1).sum()) == 2


def test_copies_and_state_dicts_keep_ids_counts_and_seed_in_any_capacity():
    table = made(70, 2, min_count=2)
    table(torch.cat([AWKWARD[:66], AWKWARD[:68]]))
    loaded = [made(rows, 2, min_count=2, seed=5) for rows in (70, 68, 1000)]
    for other in loaded:
        other.load_state_dict(table.state_dict())
    others = [*loaded, copy.deepcopy(table), pickle.loads(pickle.dumps(table))]
    vectors = [other(AWKWARD[:69]) for other in others]
    assert table.rows_used == 66
    assert all(torch.equal(each, vectors[0]) for each in [*vectors, table(AWKWARD[:69])])
    with pytest.raises(ValueError, match=r"68 ids in 'weight', but max_rows is 67"):
        made(67, 2).load_state_dict(table.state_dict())
    with pytest.raises(ValueError, match="belong to no raw ids"):
        table.load_state_dict(nn.Embedding(71, 2).state_dict(), strict=False)


def test_an_averaged_model_knows_the_ids_that_come_later():
    table = made(9, 2)
    average = torch.optim.swa_utils.AveragedModel(table, use_buffers=True)
    vectors = table(torch.tensor([-7, 3]))
    average.update_parameters(table)
    assert torch.equal(peek(average.module, torch.tensor([-7, 3])), vectors)


def test_the_map_takes_at_most_32_bytes_a_row():
    id_map = made(100_000, 1).id_map
    held = [value for owner in (id_map, id_map.index) for value in vars(owner).values() if torch.is_tensor(value)]
    assert sum(tensor.nbytes for tensor in held) <= 32 * 100_000


@pytest.mark.parametrize("count", [5, 20])
def test_retrieval_takes_and_gives_raw_ids(count):
    table, queries, ids = made(500, 4), torch.randn(count, 4), AWKWARD[AWKWARD != -1][:200].sort().values
    assert top_k(queries, table, 2)[1].tolist() == [[-1, -1]] * count
    table(ids.flip(0)[:90]), table(ids)
    table.weight.data.round_()
    scores = queries.round() @ peek(table, ids).T
    first = ids[scores.argmax(1)][:, None]
    expected = scores.masked_fill(ids == first, -torch.inf).sort(stable=True, descending=True)
    found = top_k(queries.round(), table, 30, exclude=torch.cat([first, 0 * first - 1, 0 * first + 777_777], dim=1))
    torch.testing.assert_close(found, (expected.values[:, :30], ids[expected.indices[:, :30]]))
    expected_loss = nn.functional.cross_entropy(queries @ peek(table, ids).T, torch.arange(count))
    torch.testing.assert_close(softmax_loss(queries, table, ids[:count]), expected_loss)
    torch.testing.assert_close(softmax_loss(queries, table, ids[:count], 300_000), expected_loss, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DynamicEmbedding(0, 2), "`max_rows` got 0"),
        (lambda: DynamicEmbedding(2**31, 2), "from 1 to 2,147,483,646"),
        (lambda: DynamicEmbedding(5, 2, min_count=0), "`min_count` got 0"),
        (lambda: DynamicEmbeddingBag(5, 2, mode="max"), "`mode` got 'max'"),
        (lambda: DynamicEmbedding(5, 2)(torch.ones(1)), "ids of type torch.float32"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
