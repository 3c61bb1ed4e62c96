import copy

import pytest
import torch
from torch import nn

from lightning_rec.inference import ExportError, export, load
from tests.inference.models import (
    ROWS,
    Collections,
    EmbeddingCollection,
    EmbeddingConfig,
    Function,
    Plain,
    Scorer,
    assert_eager,
    plain,
)

# isort: split
import fbgemm_gpu


def rounded(weight, dtype):
    """The values that each type can hold, from the definition of the types."""
    if dtype == "fp16":
        return weight.half().float()
    steps = {"int8": 255, "int4": 15}[dtype]
    low = weight.amin(1, keepdim=True).half().float()
    step = ((weight.amax(1, keepdim=True) - low) / steps).half().float()
    return ((weight - low) / step).nan_to_num().round().clamp(0, steps) * step + low


@pytest.mark.parametrize(("kind", "shards"), [(Collections, 3), (Plain, 1)])
@pytest.mark.parametrize("dtype", ["fp16", "int8", "int4"])
def test_quantized_tables_give_the_results_of_rounded_weights(kind, shards, dtype, served):
    model = kind()
    predictor = served(model, kind.request(3), table_dtype=dtype, shards=shards)
    reference = copy.deepcopy(model)
    for module in reference.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.embedding_dim > 1 or dtype == "fp16"):
            module.weight.data = rounded(module.weight.data, dtype)
    requests = [kind.request(size) for size in (1, 6, 2)]
    assert_eager(predictor.predict_many(requests), reference, requests)


@pytest.mark.parametrize(("dtype", "row_bytes"), [("fp32", 128), ("fp16", 64), ("int8", 36), ("int4", 20)])
def test_reported_size_and_error_are_the_true_ones(dtype, row_bytes, tmp_path):
    model, path, ids = (
        Function(lambda m, ids: m.items(ids), items=nn.Embedding(5000, 32)),
        tmp_path / "m",
        torch.arange(5000),
    )
    report = export(model, (ids,), path, table_dtype=dtype)
    predictor, weight = load(path), model.items.weight.detach()
    table, error = predictor.tables["items"], predictor(ids) - weight
    assert table.bytes == 5000 * row_bytes
    assert 0 < path.stat().st_size - table.bytes < 4096
    assert table.max_error == pytest.approx(float(error.abs().max()), abs=1e-6)
    assert table.relative_error == pytest.approx(float(error.norm() / weight.norm()), rel=1e-3)
    assert f"{table.bytes:,}" in report
    assert f"on the example: {table.max_error:.2g}" in report
    assert report == predictor.describe()


@pytest.mark.parametrize(("dtype", "steps"), [("fp16", 2048), ("int8", 255), ("int4", 15)])
def test_very_small_values_keep_every_step_alone_and_beside_larger_rows(dtype, steps, served):
    model = Function(
        lambda m, ids: (m.tiny(ids), m.mixed(ids[:, None])), tiny=nn.Embedding(60, 33), mixed=nn.EmbeddingBag(60, 33)
    )
    model.tiny.weight.data.uniform_(-1e-9, 1e-9)
    model.mixed.weight.data.uniform_(-1, 1).mul_(torch.logspace(0, -6, 60)[:, None])
    results = served(model, (torch.arange(3),), table_dtype=dtype)(torch.arange(60))
    for rows, weight in zip(results, (model.tiny.weight, model.mixed.weight), strict=True):
        step = (weight.amax(1, keepdim=True) - weight.amin(1, keepdim=True)) / steps
        assert ((rows - weight).abs() / step).max() < 0.6


@pytest.mark.parametrize(("dtype", "width"), [("int4", 7), ("int8", 3)])
def test_a_collection_of_odd_width_quantizes_beside_a_tied_table(dtype, width, served):
    def forward(m, sparse):
        rows = m.tables(sparse)
        return rows["user"].values() @ m.tables.embeddings["user"].weight.T, rows["seen"].values()

    configs = [EmbeddingConfig(ROWS[key], width, key, feature_names=[key]) for key in ("user", "seen")]
    model, requests = (
        Function(forward, tables=EmbeddingCollection(configs)),
        [(Scorer.request(n)[1],) for n in (9, 1, 4)],
    )
    predictor = served(model, requests[0], table_dtype=dtype, shards=2)
    seen = model.tables.embeddings["seen"].weight
    seen.data = rounded(seen.data, dtype)
    assert {name: table.dtype for name, table in predictor.tables.items()} == {"user": "fp32", "seen": dtype}
    assert_eager(predictor.predict_many(requests), model, requests)


@pytest.mark.parametrize(("dtype", "widest"), [("fp32", 2048), ("fp16", 4096), ("int8", 4088), ("int4", 4088)])
def test_a_table_too_wide_for_the_cuda_kernel_is_refused_at_load(dtype, widest, monkeypatch, tmp_path):
    export(nn.Embedding(2, widest + 1), (torch.arange(2),), tmp_path / "m", dtype)
    monkeypatch.setattr(fbgemm_gpu, "__variant__", "cuda")
    with pytest.raises(
        ExportError, match=f"'weight' has width {widest + 1}, .* {dtype} rows of width {widest} at most"
    ):
        load(tmp_path / "m", "cuda")


def test_a_table_that_quantizing_would_not_shrink_stays_exact(served):
    model = Function(lambda m, ids: m.bias(ids), bias=nn.Embedding(9, 1))
    predictor = served(model, (torch.arange(9),), table_dtype="int8")
    assert predictor.tables["bias"].dtype == "fp32"
    assert torch.equal(predictor(torch.arange(9)), model.bias.weight)


@pytest.mark.parametrize(("dtype", "value"), [("fp16", 1e5), ("int8", float("nan")), ("int4", float("inf"))])
def test_values_that_a_type_cannot_hold_are_refused(dtype, value, served):
    model = Function(lambda m, ids: m.items(ids), items=nn.Embedding(9, 8))
    model.items.weight.data[7, 3] = value
    with pytest.raises(ExportError, match=f"Table 'items' has values that {dtype} cannot hold"):
        served(model, (torch.arange(2),), table_dtype=dtype)


def test_tables_that_are_more_than_looked_up_stay_ordinary_and_exact(served):
    def forward(m, ids):
        hidden = m.read(ids).sum(1) + m.tied(ids).sum(1) + m.largest(ids)
        return hidden @ m.read.weight.T + m.head(hidden)

    tables = {"read": nn.Embedding(9, 8), "tied": nn.Embedding(9, 8), "largest": nn.EmbeddingBag(9, 8, mode="max")}
    model = Function(forward, head=nn.Linear(8, 9), **tables)
    model.head.weight = model.tied.weight
    predictor = served(model, (torch.randint(9, (2, 3)),), table_dtype="int4", shards=2)
    requests = [(torch.randint(9, (size, 3)),) for size in (1, 4)]
    assert_eager(predictor.predict_many(requests), model, requests)
    assert not predictor.tables
    assert "'read' is an ordinary tensor: its weight is tied to another layer or read" in predictor.describe()
    assert "'largest' is an ordinary tensor: it pools by maximum" in predictor.describe()
    with pytest.raises(IndexError, match="has id 9, but table 'read' has 9 rows"):
        predictor(torch.tensor([[9]]))


def test_a_weight_that_two_lookups_share_is_stored_once(served):
    model = Function(lambda m, ids: m.one(ids).sum(1) * m.bag(ids), one=nn.Embedding(9, 8), bag=nn.EmbeddingBag(9, 8))
    model.bag.weight = model.one.weight
    request = (torch.randint(9, (2, 3)),)
    predictor = served(model, request, shards=2)
    assert list(predictor.tables) == ["one"]
    assert_eager([predictor(*request)], model, [request])


def test_max_norm_holds_in_the_export_and_leaves_the_model_alone(served):
    model = Function(lambda m, ids: m.items(ids), items=nn.Embedding(9, 8, max_norm=1))
    before = model.items.weight.clone()
    predictor = served(model, (torch.arange(2),))
    assert torch.equal(model.items.weight, before)
    assert_eager([predictor(torch.arange(9))], model, [(torch.arange(9),)])


@pytest.mark.gpu
@pytest.mark.skipif(fbgemm_gpu.__variant__ == "cpu", reason="needs FBGEMM's CUDA kernels")
@pytest.mark.parametrize(("dtype", "shards"), [("fp32", 1), ("fp16", 2), ("int8", 3), ("int4", 4)])
@pytest.mark.parametrize("kind", [Collections, Plain])
def test_shards_on_cuda_devices_give_the_results_of_the_cpu(kind, dtype, shards, tmp_path):
    export(kind(), kind.request(3), tmp_path / "m", table_dtype=dtype, shards=shards)
    on_cuda = load(tmp_path / "m", [f"cuda:{index}" for index in range(torch.cuda.device_count())])
    for _ in range(10):
        requests = [kind.request(size) for size in (1, 6, 2)]
        for some in (requests, requests[:1]):
            expected = plain(load(tmp_path / "m").predict_many(some))
            for form in (some, [on_cuda.bucketize(*request) for request in some]):
                # The CUDA kernel turns codes into values in half precision.
                slack = {"atol": 2e-2, "rtol": 0} if dtype.startswith("int") else {}
                torch.testing.assert_close(plain(on_cuda.predict_many(form)), expected, check_device=False, **slack)


def test_cuda_is_refused_beside_the_cpu_build_of_fbgemm(monkeypatch, tmp_path):
    monkeypatch.setattr(fbgemm_gpu, "__variant__", "cpu")
    with pytest.raises(RuntimeError, match="Install fbgemm-gpu in place of fbgemm-gpu-cpu"):
        load(tmp_path / "m", "cuda")
