import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_rec.inference import ExportError, export, load
from lightning_rec.inference.format import archive
from tests.inference.models import KeyedJaggedTensor, Scorer, assert_eager, plain

# Each was written by the release of its format, with the eager model's results beside it. Never regenerate these.
FIXTURES = Path(__file__).parents[1]


def from_json(value):
    if isinstance(value, dict) and "tensor" in value:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"])).view(value["shape"])
    if isinstance(value, dict):
        parts = {key: part if key == "keys" else from_json(part) for key, part in value.items()}
        return KeyedJaggedTensor(**parts) if "keys" in parts else parts
    return value and [from_json(item) for item in value]


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("format_1/collections_int8", "Requests are merged"),
        ("format_1/plain_int4", "Requests are merged"),
        ("format_1/ordinary_fp16", "Requests are merged"),
        # The file itself says that its requests may be merged.
        ("format_1/mixing_fp32", "Requests run one by one: aten.max.default may give"),
        ("format_2/branches_int8", "Requests are merged"),
        ("format_3/raw_ids_top_k_fp32", "Requests are merged"),
    ],
)
def test_exports_of_every_format_give_their_results_and_merge_only_if_cleared(name, verdict):
    recorded, predictor = (
        from_json(json.loads((FIXTURES / f"{name}.json").read_text())),
        load(FIXTURES / f"{name}.lrec"),
    )
    torch.testing.assert_close(plain(predictor.predict_many(recorded["requests"])), recorded["results"])
    assert verdict in predictor.describe()


def rewritten(source, target, member, change):
    """A copy of an export with one JSON member edited, or with no such member if ``change`` is None."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if name != member:
                new.writestr(name, old.read(name))
            elif change:
                change(content := json.loads(old.read(name)))
                new.writestr(name, json.dumps(content))
    return target


def test_a_newer_format_is_refused_by_name(scorer, tmp_path):
    path = rewritten(scorer[1], tmp_path / "new.lrec", "manifest.json", lambda m: m.update(version=4, model=None))
    with pytest.raises(ExportError, match=r"new.lrec.*format version 4.*Upgrade"):
        load(path)


@pytest.mark.parametrize("member", ["manifest.json", "graph.json", "constants/0", "tables/1"])
def test_a_missing_member_is_refused_by_name(member, scorer, tmp_path):
    with pytest.raises(ExportError, match=f"part.lrec.*{member}"):
        load(rewritten(scorer[1], tmp_path / "part.lrec", member, None))


def test_a_damaged_file_is_refused_by_name_or_still_gives_the_right_results(scorer, tmp_path):
    model, source = scorer
    whole, path, request, draw = (source.read_bytes(), tmp_path / "bad.lrec", Scorer.request(50), random.Random(0))
    damaged = [whole[:size] for size in (0, 3, len(whole) // 2, len(whole) - 1)]
    # The directory at the end has no checksum of its own.
    for place in [*draw.sample(range(len(whole)), 60), *draw.sample(range(len(whole) - 450, len(whole)), 90)]:
        damaged.append(whole[:place] + bytes([whole[place] ^ 1 << draw.randrange(8)]) + whole[place + 1 :])
    refusals = []
    for content in damaged:
        path.write_bytes(content)
        try:
            assert_eager([load(path)(*request)], model, [request])
        except ExportError as error:
            refusals.append(str(error))
    assert len(refusals) > 60
    assert all("bad.lrec" in refusal for refusal in refusals)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_refused_unopened(tmp_path):
    torch.save(MakesAFolder(tmp_path / "made"), tmp_path / "model.ckpt")
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    with pytest.raises(ExportError, match="A checkpoint must go through `lightning-rec export`"):
        load(tmp_path / "model.ckpt")
    with pytest.raises(ExportError, match="no export"):
        load(tmp_path / "model.pkl")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"op": "aten.from_the_future.default"}, "operator 'aten.from_the_future.default'"),
        ({"op": "python.eval"}, "operator 'python.eval'"),
        ({"op": "aten.save.default"}, "operator 'aten.save.default'"),
        ({"op": "aten.from_file.default"}, "operator 'aten.from_file.default'"),
        ({"op": "c10d.barrier.default"}, "operator 'c10d.barrier.default'"),
        ({"kwargs": {"dim = print(), other": 1}}, "unknown arguments"),
    ],
)
def test_a_graph_may_name_only_tensor_operators_and_their_arguments(change, cause, scorer, tmp_path):
    path = rewritten(scorer[1], tmp_path / "m.lrec", "graph.json", lambda graph: graph["nodes"][-1].update(change))
    with pytest.raises(ExportError, match=cause):
        load(path)


def test_a_save_that_fails_half_way_leaves_the_older_export(tmp_path, monkeypatch):
    old, new, path, ids = nn.Embedding(9, 4), nn.Embedding(9, 4), tmp_path / "model.lrec", torch.arange(9)
    export(old, (ids,), path)

    def full_disk(*args):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(archive, "_write_tensor", full_disk)
        with pytest.raises(OSError, match="No space"):
            export(new, (ids,), path)
    assert list(tmp_path.iterdir()) == [path]
    serving_old = load(path)
    export(new, (ids,), path, metadata={"trained": "today"})
    assert torch.equal(serving_old(ids), old.weight)
    assert torch.equal(load(path)(ids), new.weight)
    assert load(path).metadata == {"trained": "today"}
    assert zipfile.Path(path, "description.txt").read_text().strip() == load(path).describe()
