import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from lightning_rec.inference import ExportError, export
from tests.inference.models import (
    Collections,
    EmbeddingBagCollection,
    Function,
    KeyedJaggedTensor,
    Scorer,
    assert_eager,
    features,
    pooled_table,
)

IDS = (torch.tensor([1, 2, 3]),)


def check(served, model, request, **options):
    predictor = served(model, request(3), **options)
    requests = [request(size) for size in (1, 4, 2)]
    assert "Requests are merged" in predictor.describe()
    assert_eager(predictor.predict_many(requests), model, requests)
    return predictor


def test_the_dlrm_of_torchrec_exports(served):
    from torchrec.models.dlrm import DLRM

    check(served, DLRM(Scorer().tables, 2, [4, 8], [4, 1]), Scorer.request, shards=2)


def test_a_causal_transformer_exports_with_its_length_dynamic_up_to_its_limit(served):
    def forward(m, items):
        length = items.shape[1]
        hidden = m.items(items) + m.positions(torch.arange(length, device=items.device))
        hidden = m.encoder(hidden, mask=torch.ones(length, length, dtype=torch.bool).triu(1))
        return hidden[:, -1].view(len(items), -1)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model = Function(forward, items=nn.Embedding(9, 8, padding_idx=0), positions=nn.Embedding(7, 8), encoder=encoder)
    predictor = check(served, model, lambda size: (torch.randint(9, (size, size + 2)),), shards=2)
    with pytest.raises(IndexError, match="id 7, but table 'positions' has 7 rows"):
        predictor(torch.ones(1, 8, dtype=torch.int64))


def test_features_may_be_permuted_split_read_and_made_inside_the_model(served):
    def forward(m, sparse, user):
        chosen, _ = sparse.permute([2, 0, 1]).split([2, 1])
        made = KeyedJaggedTensor(["seen", "user"], torch.cat([user % 29, user]), lengths=user.new_ones(2 * len(user)))
        genres = sparse["genre"]
        return m.tables(chosen).values() + m.tables(made).values(), m.bag(genres.values(), genres.offsets())

    model = Function(forward, tables=Scorer().tables, bag=nn.EmbeddingBag(3, 4, include_last_offset=True))
    check(served, model, lambda size: (features(["user", "genre", "seen"], size), torch.randint(41, (size,))), shards=2)


def test_subclasses_and_hooks_keep_their_behaviour(served):
    class Doubled(EmbeddingBagCollection):
        def forward(self, sparse):
            return super().forward(sparse).values() * 2

    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 3

    model = Function(
        lambda m, sparse, ids: m.bags(sparse) + m.rows(ids),
        bags=Doubled([pooled_table("t", 8, ["user"])]),
        rows=Scaled(9, 8),
    )
    model.bags.register_forward_hook(lambda module, args, result: result + 1)
    predictor = check(served, model, lambda size: (features(["user"], size), torch.randint(9, (size,))))
    assert list(predictor.tables) == ["t", "rows"]


@dataclass
class Batch:
    labels: torch.Tensor
    inputs: dict


def test_nested_arguments_need_neither_their_classes_nor_their_unused_parts(served):
    def forward(m, batch, count):
        return m.items(batch.inputs["ids"]).view(len(batch.labels), -1).topk(count)

    model = Function(forward, items=nn.Embedding(9, 8))
    predictor = served(model, (Batch(torch.zeros(3), {"ids": IDS[0]}), 2))
    result = predictor({"inputs": {"ids": torch.tensor([5])}}, 2)
    assert torch.equal(result.indices, model.items.weight[5:6].topk(2).indices)
    with pytest.raises(ValueError, match="fixed as 2 at export, but is 3"):
        predictor({"inputs": {"ids": torch.tensor([5])}}, 3)
    with pytest.raises(TypeError, match=r"no 'inputs\[0\].inputs\['ids'\]'"):
        predictor({"inputs": {}}, 2)


def test_a_branch_on_a_size_becomes_a_check_of_each_request(served):
    model = Function(lambda m, ids: m.items(ids).sum(1) * (2 if ids.shape[1] > 5 else 1), items=nn.Embedding(9, 4))
    predictor = check(served, model, lambda size: (torch.randint(9, (size, size + 1)),))
    with pytest.raises(RuntimeError, match=r"exported for inputs with inputs\[0\].shape\[1\] <= 5"):
        predictor(torch.ones(1, 6, dtype=torch.int64))


def test_the_model_is_left_as_it_was(served):
    model = Collections()
    model.head[0].eval()

    def snapshot():
        return [(type(m), m.training, dict(m._parameters), set(vars(m))) for m in model.modules()]

    before, weights = snapshot(), copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        served(model, Collections.request(2), table_dtype="int8")
    assert snapshot() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@torch.library.custom_op("export_tests::twice", mutates_args=())
def twice(values: torch.Tensor) -> torch.Tensor:
    return values * 2


twice.register_fake(torch.empty_like)


def counts_calls(m, rows):
    m.norm.num_batches_tracked += 1
    return rows


UNEXPORTABLE = {
    "branch on values": (lambda m, rows: rows if rows.sum() > 0 else -rows, r"test_export.py:\d+ .*rows.sum\(\) > 0"),
    "NumPy": (lambda m, rows: torch.from_numpy(rows.numpy()), r"cannot trace the model at .*test_export.py"),
    "custom operator": (lambda m, rows: twice(rows), "uses 'twice.default'"),
    "randomness": (lambda m, rows: rows + torch.rand(4), "differs from the eager model on the example"),
    "loop over samples": (lambda m, rows: torch.stack(list(rows)), "one batch size only"),
    "state": (counts_calls, "changes its own weights or buffers"),
    "foreign result": (lambda m, rows: {"ok": rows, "bad": {1, 2}}, r"result\['bad'\] is a set"),
    "broken": (lambda m, rows: rows @ rows, "The model itself fails on the example"),
}


@pytest.mark.parametrize("name", UNEXPORTABLE)
def test_what_cannot_be_exported_is_refused_with_the_cause_and_the_old_file_stays(name, tmp_path):
    function, cause = UNEXPORTABLE[name]
    model = Function(lambda m, ids: function(m, m.items(ids)), items=nn.Embedding(9, 4), norm=nn.BatchNorm1d(4))
    path = tmp_path / "model.lrec"
    path.write_text("older")
    with pytest.raises(ExportError, match=cause):
        export(model, IDS, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]
    assert model.training


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        ({"table_dtype": "int2"}, ValueError, "one of fp32, fp16, int8, int4"),
        ({"shards": 0}, ValueError, "shards must be"),
        ({"path": "."}, IsADirectoryError, "is a folder"),
        ({"example_args": IDS * 2}, ExportError, "does not fit forward"),
        ({"example_args": (IDS[0].numpy(),)}, ExportError, "'input' is a ndarray"),
        ({"example_args": (IDS[0][:0],)}, ExportError, "holds no sample"),
        ({"model": nn.Embedding(9, 4, device="meta")}, ExportError, "on the meta device"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(change, kind, cause, tmp_path):
    with pytest.raises(kind, match=cause):
        export(**{"model": nn.Embedding(9, 4), "example_args": IDS, "path": tmp_path / "m"} | change)
