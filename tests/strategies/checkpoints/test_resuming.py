"""A run that is saved and resumed equals one that never stopped."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torchrec import DataType

from lightning_rec.optim import SplitOptimizer
from lightning_rec.strategies import consolidate
from tests.strategies.checkpoints.resuming import (
    OPTIMIZERS,
    Positioned,
    adagrad,
    adam,
    scheduled,
    split,
    train,
    uninterrupted,
)
from tests.support.ranks import outcomes, run
from tests.support.toy import Toy, assert_same, make_trainer


@pytest.mark.parametrize(
    ("world", "plans"),
    [
        (1, ["auto"] * 4),
        (2, ["data_parallel", "column_wise", "column_wise", "table_wise"]),
        (3, ["row_wise", "row_wise", "table_wise", "row_wise"]),
    ],
)
def test_five_steps_on_two_ranks_and_five_under_another_plan_equal_ten(saved, world, plans):
    def resume_each():
        cases = zip(OPTIMIZERS, plans, strict=True)
        return [train(Toy(o, device=torch.device("meta"), seed=1), world, plan, saved[o]) for o, plan in cases]

    for results in run(resume_each, world=world):
        for optimizer, result in zip(OPTIMIZERS, results, strict=True):
            assert_same(result, uninterrupted(optimizer))


def test_columns_saved_by_fbgemm_resume_as_rows_on_our_kernel_and_the_reverse(saved, tmp_path):
    def both_ways():
        fbgemm = {"use_experimental_tbe": False}
        on_fbgemm = train(Toy(adagrad, seed=1), 2, "table_wise", saved[adagrad], strategy=fbgemm)
        train(Toy(adagrad), 2, "column_wise", save_in=tmp_path, strategy=fbgemm, max_steps=5)
        return on_fbgemm, train(Toy(adagrad, seed=1), 2, "row_wise", tmp_path / "step=5.ckpt")

    for result in run(both_ways)[0]:
        assert_same(result, uninterrupted(adagrad))


def test_a_table_that_is_now_excluded_gets_its_weights_and_state(saved):
    result = train(Toy(adagrad, seed=1), resume=saved[adagrad], strategy={"exclude": ["shared"]})
    assert_same(result, uninterrupted(adagrad))


@pytest.mark.parametrize("optimizer", [adagrad, split])
def test_a_consolidated_checkpoint_resumes_under_the_auto_strategy(saved, tmp_path, optimizer):
    consolidate(saved[optimizer], tmp_path / "one.ckpt")
    result = train(Toy(optimizer, seed=1), resume=tmp_path / "one.ckpt", strategy="auto")
    assert_same(result, uninterrupted(optimizer))


def test_ordinary_and_one_device_checkpoints_resume_on_two_ranks(tmp_path):
    train(Toy(adagrad), save_in=tmp_path / "plain", strategy="auto", max_steps=5)
    train(Toy(adam), save_in=tmp_path / "ours", max_steps=5)

    def resume_both():
        plain = train(Toy(adagrad, seed=1), 2, "column_wise", tmp_path / "plain/step=5.ckpt")
        return plain, train(Toy(adam, seed=1), 2, "row_wise", tmp_path / "ours/step=5.ckpt")

    plain, ours = run(resume_both)[1]
    assert_same(plain, uninterrupted(adagrad))
    assert_same(ours, uninterrupted(adam))


def test_state_follows_a_parameters_name_when_their_order_changes(saved):
    def backwards(model):
        return scheduled(torch.optim.Adam(list(model.parameters())[::-1], lr=0.02, eps=1e-14))

    assert_same(train(Toy(backwards, seed=1), resume=saved[adam]), uninterrupted(adam))


def test_a_half_precision_table_resumes_bit_for_bit_in_a_process_with_another_seed(tmp_path):
    def resumed_and_straight(world):
        folder, half = tmp_path / str(world), partial(Toy, adam, data_type=DataType.FP16)
        straight = train(half(), world, "row_wise", save_in=folder)
        return train(half(seed=1), world, "row_wise", folder / "step=5.ckpt"), straight

    for resumed, straight in (resumed_and_straight(1), run(resumed_and_straight, 2)[0]):
        assert straight["bags.embedding_bags.shared.weight"].dtype == torch.float16
        assert_same(resumed, straight, tolerance=0)


@pytest.mark.parametrize("steps_with_momentum", [range(5, 10), [0, 1, 2, 3, 4, 7, 8, 9]], ids=["on", "off and on"])
def test_sgd_resumes_with_momentum_that_was_switched_just_before_the_save(tmp_path, steps_with_momentum):
    def switch(trainer, *_):
        trainer.optimizers[0].param_groups[0]["momentum"] = 0.9 * (trainer.global_step in steps_with_momentum)

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9 * (0 in steps_with_momentum))

    def straight_and_resumed():
        switcher = LambdaCallback(on_train_batch_end=switch)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
        straight = train(Toy(sgd), 2, "row_wise", callbacks=[switcher, saver], enable_checkpointing=True)
        return straight, train(Toy(sgd, seed=1), 2, "column_wise", tmp_path / "step=5.ckpt", callbacks=[switcher])

    assert_same(*run(straight_and_resumed)[0])


def test_each_rank_gets_its_own_loader_state_back(tmp_path):
    class OwnState(Positioned):
        def state_dict(self):
            return {**super().state_dict(), "rank": self.rank}

        def load_state_dict(self, state):
            self.restored = state

    def restored():
        trainer = make_trainer(2, max_steps=3)
        trainer.fit(Toy(), OwnState(2))
        trainer.save_checkpoint(tmp_path / "x.ckpt")
        make_trainer(2, max_steps=4).fit(Toy(), loader := OwnState(2), ckpt_path=tmp_path / "x.ckpt")
        return loader.restored

    assert run(restored) == [{"position": 3, "rank": 0}, {"position": 3, "rank": 1}]


def test_tables_that_moved_to_another_optimizer_are_refused_by_name(tmp_path):
    def three_way(model):
        adagrad, sgd = partial(torch.optim.Adagrad, lr=0.1), partial(torch.optim.SGD, lr=0.1)
        return SplitOptimizer(model, tables=adagrad, dense=sgd, non_fused_tables=sgd)

    train(Toy(three_way), sharding={"tiny": "data_parallel"}, save_in=tmp_path, max_steps=5)
    with pytest.raises(ValueError, match=r"step=5.ckpt does not fit: .*tiny.weight' was in parameter group 1"):
        train(Toy(three_way), resume=tmp_path / "step=5.ckpt")


def test_the_state_of_another_optimizer_is_refused_by_name(saved):
    with pytest.raises(ValueError, match=r"step=5.ckpt does not fit: table 'shared' has the state .*'sum'"):
        train(Toy(adam), resume=saved[adagrad])


def test_other_table_shapes_are_refused_by_name_on_every_rank(saved):
    for result in outcomes(lambda: train(Toy(adagrad, width=4), 2, "row_wise", saved[adagrad])):
        assert result.kind == "ValueError"
        assert f"'shared' is 40 x 4, but in the checkpoint {saved[adagrad]} it is 40 x 8" in result.message


def test_the_checkpoint_of_format_1_still_resumes():
    # Two ranks saved it at step 5, with the `adam` optimizer and the MIXED plan. It must never be made again.
    kept = Path(__file__).with_name("format_1.ckpt")
    with pytest.warns(UserWarning, match="goes on lazily"):
        assert_same(train(Toy(adam, seed=1), resume=kept), uninterrupted(adam, lazy=True))
