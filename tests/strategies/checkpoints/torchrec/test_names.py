"""Pairing a TorchRec checkpoint's keys with a model's."""

import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from lightning_rec.strategies.checkpoints.torchrec.names import match
from tests.support.toy import Loader, assert_same, make_trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*single process")
NAMES = ["ebc.embedding_bags.t.weight", "fc.weight", "fc.bias", "tower.fc.weight", "tower.fc.bias", "scale"]


@pytest.mark.parametrize("ours", ["", "net.", "model._orig_mod."])
@pytest.mark.parametrize("theirs", ["", "model.", "app.model._dmp_wrapped_module.module.model."])
@pytest.mark.parametrize("optimizer", ["optim.state.", "state.model.", "app.optim.state.dense.module."])
def test_prefixes_on_either_side_do_not_matter(ours, theirs, optimizer):
    state = {name: f"{optimizer}{name}.{'t.momentum1' if 'ebc' in name else 'sum'}" for name in NAMES}
    found = match([*(theirs + name for name in NAMES), *state.values(), "epoch"], [ours + n for n in NAMES], {})
    assert found.weights == {ours + name: theirs + name for name in NAMES}
    assert found.state == {ours + name: {key.rpartition(".")[2]: key} for name, key in state.items()}
    assert (found.theirs_left, found.ours_left) == (["epoch"], [])


def test_nothing_is_guessed():
    assert not match([f"{copy}.{name}" for copy in ("model", "ema") for name in NAMES], NAMES, {}).weights
    found = match([f"model.{name.replace('tower', 'side')}" for name in NAMES], NAMES, {})
    assert found.ours_left == ["tower.fc.weight", "tower.fc.bias"]
    assert found.theirs_left == ["model.side.fc.weight", "model.side.fc.bias"]


@pytest.mark.parametrize("renames", [{"side": "tower"}, {"side": "net.tower"}, {"model.side.fc": "net.tower.fc"}])
def test_a_renamed_part_takes_its_optimizer_state_along(renames):
    theirs = [name.replace("tower", "side") for name in NAMES]
    keys = [*(f"model.{name}" for name in theirs), *(f"optim.state.{name}.sum" for name in theirs)]
    found = match(keys, [f"net.{name}" for name in NAMES], renames)
    assert found.state["net.tower.fc.bias"] == {"sum": "optim.state.side.fc.bias.sum"}
    assert found.state["net.fc.bias"] == {"sum": "optim.state.fc.bias.sum"}
    assert (found.theirs_left, found.ours_left) == ([], [])


class Model(L.LightningModule):
    def __init__(self, seed, head="head", optimizer=torch.optim.Adagrad):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleDict({"films": nn.Embedding(9, 4), "hidden": nn.Linear(4, 4), head: nn.Linear(4, 1)})
        self.optimizer = optimizer

    def training_step(self, ids, batch_idx):
        return nn.Sequential(*self.layers.values())(ids).square().mean()

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=0.1)


def fit(model, path=None, steps=2, **strategy):
    make_trainer(strategy=strategy).fit(model, Loader([torch.arange(5)] * steps), ckpt_path=path)
    return list(weights(model).values())


def test_what_is_left_on_either_side_is_listed_and_the_map_pairs_it(tmp_path):
    fit(theirs := Model(0, head="out"))
    state = {"model": theirs.state_dict(), "optim": theirs.trainer.optimizers[0].state_dict()}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    sides = r"only the model has 'layers.head.weight', .* only the checkpoint has 'model.layers.out"
    with pytest.raises(ValueError, match=sides):
        fit(Model(1), tmp_path)
    with pytest.raises(ValueError, match="`torchrec_names` has 'ou', which no key holds"):
        fit(Model(1), tmp_path, torchrec_names={"ou": "head"})
    # torch's own optimizers go by position, which says nothing of another program's parameters.
    with pytest.raises(ValueError, match=r"no state for 'layers.films.weight', .* no owner for .*state.0.step"):
        fit(Model(1), tmp_path, torchrec_names={"out": "head"})
    names = {"out": "head"} | {f"state.{index}": name for index, name in enumerate(Model(1).state_dict())}
    with pytest.raises(ValueError, match="has the state 'sum', but Adam keeps 'exp_avg', 'exp_avg_sq'"):
        fit(Model(1, optimizer=torch.optim.Adam), tmp_path, torchrec_names=names)
    torch.testing.assert_close(fit(Model(1), tmp_path, torchrec_names=names), fit(Model(0), steps=4))


def test_weights_alone_load_with_a_warning_and_so_do_some_of_them_if_the_module_allows_it(tmp_path):
    dcp.save({"model": Model(0).state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.warns(UserWarning, match="no optimizer state for 'layers.films.weight'"):
        torch.testing.assert_close(fit(Model(1), tmp_path), fit(Model(0)))
    model, expected = Model(1, head="new"), weights(Model(0)) | weights(Model(1, head="new").layers)
    model.strict_loading, model.test_step = False, lambda *_: None
    with pytest.warns(UserWarning, match="only the model has 'layers.new.weight'"):
        make_trainer().test(model, Loader([torch.arange(5)]), ckpt_path=tmp_path)
    assert_same(weights(model), {n: expected[n.removeprefix("layers.") if "new" in n else n] for n in weights(model)})
