import logging
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam

from lightning_rec.callbacks import BaselineComparison, CompileModel, CompileOptimizerStep
from lightning_rec.optim import RowWiseAdagrad, SplitOptimizer
from tests.callbacks.models import Counting, Plain, over_all, plain_batches, scheduled, toy_batches
from tests.support import ranks
from tests.support.toy import Toy, assert_same, fit, make_trainer, weights

OPTIMIZERS = {
    "sgd": over_all(SGD, maximize=True),
    "nesterov": over_all(SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": over_all(SGD, momentum=0.9, dampening=0.5),
    "adagrad": over_all(Adagrad, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.1),
    "amsgrad": over_all(Adam, eps=1e-3, weight_decay=0.1, amsgrad=True, betas=(0.9, 0.5)),
    "adamw": over_all(AdamW, eps=1e-4, weight_decay=0.5),
}
twelve = partial(plain_batches, steps=12)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_schedule_of_rate_and_momentum_gives_torchs_weights_and_state_from_one_graph(optimizer):
    def train(*callbacks):
        model = Plain(scheduled(OPTIMIZERS[optimizer], steps=12))
        trainer = make_trainer(strategy="auto", callbacks=list(callbacks))
        trainer.fit(model, twelve(0))
        state = trainer.optimizers[0].state_dict()["state"]
        grads = {f"grad of {name}": weight.grad for name, weight in model.named_parameters()}
        return weights(model) | grads | {(i, name): s[name] for i, s in state.items() for name in sorted(s)}

    backend = Counting()
    assert_same(train(CompileOptimizerStep(backend, fullgraph=True)), train())
    assert (len(backend.graphs), backend.runs) == (1, 12)


@pytest.mark.parametrize(
    "optimizer", [over_all(SGD, momentum=0.9), over_all(Adagrad), over_all(Adam), OPTIMIZERS["adamw"]]
)
def test_infinite_weights_stay_as_torch_leaves_them(optimizer):
    class Masked(Plain):
        def __init__(self):
            super().__init__(optimizer)
            self.mlp[0].bias.data[:2] = torch.tensor([torch.inf, -torch.inf])

    train = partial(fit, Masked, batches=plain_batches, max_steps=3)
    actual = train(callbacks=[CompileOptimizerStep("eager")])
    assert actual["mlp.0.bias"][:2].tolist() == [torch.inf, -torch.inf]
    torch.testing.assert_close(actual, train())


@pytest.mark.parametrize(("world", "pipeline"), [(1, False), (2, True)])
def test_a_split_optimizer_with_replicated_tables_clipping_and_accumulation_agrees(world, pipeline):
    optimizer = scheduled(lambda model: SplitOptimizer(model, RowWiseAdagrad, AdamW, Adagrad))
    strategy = {"sharding": {"again": "data_parallel"}, "exclude": ["tiny"], "pipeline": pipeline}
    options = {"strategy": strategy, "gradient_clip_val": 0.2, "accumulate_grad_batches": 2}
    train = partial(fit, partial(Toy, optimizer), world, batches=partial(toy_batches, steps=6), **options)

    def both():
        backend = Counting()
        assert_same(train(callbacks=[CompileOptimizerStep(backend)]), train())
        return len(backend.graphs), backend.runs

    # One graph for the dense layers, and one for the excluded table.
    assert ranks.run(both, world=world) == [(2, 6)] * world


def test_steps_that_the_loss_scaler_skips_stay_skipped():
    def train(*callbacks):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**19))
        model = partial(Plain, over_all(SGD, lr=0.01, momentum=0.9))
        return fit(model, batches=plain_batches, plugins=plugin, callbacks=list(callbacks))

    backend = Counting()
    assert_same(train(CompileOptimizerStep(backend)), train())
    assert 0 < backend.runs < 8


@pytest.mark.parametrize("strategy", ["rec_sharded", "auto"])
@pytest.mark.parametrize("compiled_half", ["first", "second"])
def test_a_checkpoint_carries_over_between_compiled_and_eager_runs(strategy, compiled_half, tmp_path):
    def train(compiled, epochs, ckpt_path=None):
        model, saving = (Plain(scheduled(OPTIMIZERS["adamw"])), ModelCheckpoint(tmp_path / f"{compiled}{epochs}"))
        ours = [CompileOptimizerStep("eager"), CompileModel("eager", compile_on_step=1), BaselineComparison(2)]
        options = {"max_epochs": epochs, "enable_checkpointing": True, "limit_train_batches": 3}
        trainer = make_trainer(strategy=strategy, callbacks=[saving, *ours * compiled], **options)
        trainer.fit(model, plain_batches(0), ckpt_path=ckpt_path)
        return weights(model), saving.best_model_path

    _, path = train(compiled_half == "first", 1)
    assert_same(train(compiled_half == "second", 2, path)[0], train(False, 2)[0])


def test_what_cannot_be_compiled_is_left_to_torch_and_named(caplog):
    model = partial(Plain, lambda model: SplitOptimizer(model, SparseAdam, Adam), sparse=True)
    train, backend = partial(fit, model, batches=plain_batches, strategy="auto"), Counting()
    with caplog.at_level(logging.INFO):
        assert_same(train(callbacks=[CompileOptimizerStep(backend)]), train())
    assert backend.runs == 8
    (summary,) = [message for message in caplog.messages if message.startswith("CompileOptimizerStep")]
    assert "graphs 1" in summary
    assert "SparseAdam is not compiled" in summary


@pytest.mark.parametrize(("optimizer", "name"), [(over_all(RMSprop), "RMSprop"), (over_all(Adam, fused=True), "fused")])
def test_a_run_with_nothing_to_compile_is_refused(optimizer, name):
    with pytest.raises(ValueError, match=f"nothing to compile: the model's optimizer is .*{name}"):
        fit(partial(Plain, optimizer), batches=plain_batches, strategy="auto", callbacks=[CompileOptimizerStep()])
