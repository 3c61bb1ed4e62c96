"""Models built from nn.Embedding and nn.EmbeddingBag train unchanged, to the numbers of strategy="auto"."""

import re
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from examples import deepfm, matrix_factorization, sasrec
from tests.strategies.planner.test_planning import printed_plans
from tests.support import ranks
from tests.support.toy import KINDS, Loader, assert_same, fit, make_trainer, this_rank, weights

EXAMPLES = {
    "matrix factorization": (matrix_factorization.MatrixFactorization, matrix_factorization.dataset),
    "deepfm": (deepfm.DeepFM, deepfm.dataset),
    "sasrec": (sasrec.SASRec, sasrec.dataset),
}


def seeded(make_model):
    torch.manual_seed(0)
    return make_model()


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize(("world", "sharding"), [(1, "auto"), (2, "auto"), (2, "row_wise")])
def test_the_examples_train_to_the_numbers_of_the_auto_strategy(name, world, sharding):
    model, dataset = EXAMPLES[name]

    def train(world, strategy):
        return fit(partial(seeded, model), world, batches=lambda rank: loader(world), strategy=strategy)

    def loader(world):
        # Lightning's distributed sampler would shuffle an ordinary loader, so each rank takes every other sample.
        samples = range(this_rank(), 320, world)
        return Loader(DataLoader(dataset(320), 32 // world, sampler=samples))

    expected = train(1, "auto")
    assert all(not torch.equal(expected[key], before) for key, before in weights(seeded(model)).items())
    for actual in ranks.run(train, world, {"sharding": sharding}, world=world):
        assert_same(actual, expected)


class Plain(L.LightningModule):
    """Computes a loss from ``step(self, batch)``, over whatever modules it is given."""

    def __init__(self, step, optimizer=None, **modules):
        super().__init__()
        self.step = step
        self.optimizer = optimizer or partial(torch.optim.Adagrad, lr=0.1, eps=1e-3)
        for name, module in modules.items():
            self.add_module(name, module)

    def training_step(self, batch, batch_idx):
        outputs = self.step(self, batch)
        return sum((output - 1).square().flatten(1).sum(1).mean() for output in outputs)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def make_batch(seed, size=4):
    generator = torch.Generator().manual_seed(seed)
    return {
        "ids": torch.randint(20, (size, 3, 2), generator=generator),
        "weights": torch.rand(size, 6, generator=generator),
        "lengths": torch.randint(7, (size,), generator=generator),
    }


def completed(batch):
    """Adds the ids as bags of the batch's lengths."""
    kept = torch.arange(6) < batch["lengths"][:, None]
    offsets = nn.functional.pad(batch["lengths"].cumsum(0), (1, 0))
    flat = {"flat": batch["ids"].flatten(1)[kept], "flat_weights": batch["weights"][kept]}
    return {**batch, **flat, "offsets": offsets, "starts": offsets[:-1].clone()}


def batches(rank, world=1):
    return Loader(
        completed({name: tensor.chunk(world)[rank] for name, tensor in make_batch(step).items()}) for step in range(6)
    )


def check(make_model, world, **strategy):
    expected = fit(partial(seeded, make_model), batches=batches, strategy="auto")
    job = partial(fit, partial(seeded, make_model), world, batches=partial(batches, world=world), strategy=strategy)
    for actual in ranks.run(job, world=world):
        assert_same(actual, expected)


def every_call():
    def step(model, batch):
        ids, flat, starts = batch["ids"], batch["flat"], batch["starts"]
        return [
            model.rows(ids),
            model.rows(ids[:, 1].int()),
            model.rows(ids[0, 0, 0] * 0).expand(1, -1),
            model.padded(ids[:, :, 0]).mul_(2),
            model.sparse(ids[:, 2, 1]),
            model.pretrained(ids[:, 0]) * model.rows(ids[:, 0]),
            model.sums(ids.flatten(1)),
            model.sums(flat, starts),
            model.sums(input=flat, offsets=starts, per_sample_weights=batch["flat_weights"]),
            model.sums(ids.flatten(1), per_sample_weights=model.gate(batch["weights"])),
            model.means(flat, batch["offsets"]),
            model.padded_means(flat, starts),
        ]

    return Plain(
        step,
        rows=nn.Embedding(20, 4),
        padded=nn.Embedding.from_pretrained(torch.randn(20, 4), freeze=False, padding_idx=13),
        sparse=nn.Embedding(20, 6, sparse=True),
        pretrained=nn.Embedding.from_pretrained(torch.randn(20, 4)),
        sums=nn.EmbeddingBag(20, 4, mode="sum"),
        means=nn.EmbeddingBag(20, 10, include_last_offset=True),
        padded_means=nn.EmbeddingBag(20, 4, padding_idx=2),
        gate=nn.Linear(6, 6),
    )


@pytest.mark.parametrize(("world", "kind"), [(1, "auto"), *((2, kind) for kind in KINDS)])
def test_every_way_to_call_them_gives_the_numbers_of_the_auto_strategy(world, kind):
    check(every_call, world, sharding=kind)


@pytest.mark.parametrize("world", [1, 2])
def test_plain_modules_run_on_fbgemm_too(world):
    sharding = {"rows": "row_wise", "sums": "table_wise", "padded": "row_wise"}
    check(every_call, world, sharding=sharding, exclude=["sparse", "means"], use_experimental_tbe=False)


@pytest.mark.parametrize("world", [1, 2])
def test_a_joined_lookup_that_goes_unused_or_detached_moves_no_row_under_momentum(world):
    def step(model, batch):
        ids, late = batch["ids"], model.trainer.global_step > 2
        outputs = [model.first(ids[:, 0]), model.second(ids[:, 1]).detach() if late else model.second(ids[:, 1])]
        return outputs if late else [*outputs, model.third(ids[:, 2])]

    def job():
        tables = {name: nn.Embedding(20, 4) for name in ("first", "second", "third")}
        model, snapshots = Plain(step, partial(torch.optim.SGD, lr=0.1, momentum=0.9), **tables), []
        model.on_train_batch_end = lambda *_: snapshots.append(weights(model))
        make_trainer(world, strategy={"sharding": "row_wise"}).fit(model, batches(this_rank(), world))
        return [not torch.equal(snapshots[2][name], snapshots[-1][name]) for name in snapshots[0]]

    assert ranks.run(job, world=world) == [[True, False, False]] * world


def test_separate_modules_share_one_exchange_one_forward_and_one_update():
    def calls_in_last_step(count):
        def step(model, batch):
            return [table(batch["ids"][:, index % 3, index % 2]) for index, table in enumerate(model.tables)]

        model = Plain(step, tables=nn.ModuleList(nn.Embedding(20, 4) for _ in range(count)))
        profile = torch.profiler.profile()
        model.on_train_batch_start = lambda batch, index: profile.start() if index == 3 else None
        model.on_train_batch_end = lambda output, batch, index: profile.stop() if index == 3 else None
        make_trainer(2, strategy={"sharding": "row_wise"}).fit(model, batches(this_rank(), 2))
        names = [event.name for event in profile.events()]
        return [names.count(name) for name in ("rec_sharded: lookup", "rec_sharded: update", "c10d::alltoall_base_")]

    for one, many in ranks.run(lambda: (calls_in_last_step(1), calls_in_last_step(26))):
        assert many == one
        assert many[:2] == [1, 1]
        assert many[2] > 0


class Doubled(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


def unfusable():
    def step(model, batch):
        ids = batch["ids"].flatten(1)
        others = [model.get_submodule(name)(ids) for name in ("maximum", "doubled", "small", "skipped", "taken")]
        return [model.head(model.tied(ids)) / 10, *others]

    model = Plain(
        step,
        tied=nn.Embedding(20, 4),
        head=nn.Linear(4, 20),
        maximum=nn.EmbeddingBag(30, 4, mode="max"),
        doubled=Doubled(30, 4),
        small=nn.Embedding(20, 4),
        skipped=nn.Embedding(30, 4),
        taken=nn.Embedding(30, 4),
        bounded=nn.Embedding(30, 4, max_norm=1.0).requires_grad_(False),
    )
    model.head.weight = model.tied.weight
    return model


@pytest.mark.parametrize("world", [1, 2])
def test_tables_that_cannot_or_shall_not_be_fused_stay_ordinary(world):
    check(unfusable, world, exclude=["skip*"], min_rows=21)


def test_the_plan_says_why_a_table_stays_ordinary():
    (plan,) = printed_plans(lambda: fit(unfusable, batches=batches, strategy={"exclude": ["skipped"]}))
    *lines, total = plan.splitlines()[3:]
    assert total == "Memory of tables, by rank: 0: 9.7 KiB"
    notes = {row[0]: row[-1] for row in (re.split(r"\s{2,}", line) for line in lines)}
    assert notes == {
        "tied": "exact",
        "maximum": "max pooling",
        "doubled": "subclass with its own forward",
        "small": "exact",
        "skipped": "excluded",
        "taken": "exact",
        "bounded": "max_norm",
    }


def full_softmax():
    def step(model, batch):
        return [model.users(batch["ids"][:, 0, 0]) @ model.items.weight.T + model.items(batch["ids"][:, 0, 1])[:, :1]]

    return Plain(step, users=nn.Embedding(20, 4), items=nn.Embedding(20, 4))


@pytest.mark.parametrize(("world", "kind"), [(1, "auto"), (2, "data_parallel"), (2, "row_wise"), (2, "table_wise")])
def test_training_through_the_weight_itself_gives_the_right_result(world, kind):
    check(full_softmax, world, sharding=kind)


@pytest.mark.parametrize("world", [1, 2])
def test_so_does_leaving_the_table_out(world):
    check(full_softmax, world, exclude=["items"])


@pytest.mark.parametrize("read", [lambda w: w.data, lambda w: w.detach(), lambda w: w[0], lambda w: torch.cat([w])])
def test_a_shard_never_passes_for_the_whole_weight(read):
    def job():
        model = every_call()
        make_trainer(2, strategy={"sharding": "row_wise"}).predict(_without_predictions(model), batches(0))
        assert torch.equal(read(model.rows.weight), read(weights(model)["rows.weight"]))

    ranks.run(job)


def _without_predictions(model):
    model.predict_step = lambda batch: None
    return model


def test_on_one_device_the_weight_can_be_read_and_assigned_between_steps():
    def make_model():
        def normalize(*_):
            model.rows.weight.data = nn.functional.normalize(model.rows.weight.data)

        model = Plain(lambda model, batch: [model.rows(batch["ids"])], rows=nn.Embedding(20, 4))
        model.on_train_batch_end = normalize
        return model

    check(make_model, 1)


def test_meta_tables_start_normal_with_a_padding_row_of_zeros_on_every_plan():
    def start(world):
        torch.manual_seed(0)
        model = _without_predictions(Plain(None, rows=nn.Embedding(300_000, 4, padding_idx=280_000, device="meta")))
        make_trainer(world, strategy={"sharding": "row_wise"}).predict(model, batches(0))
        return weights(model)["rows.weight"]

    table = start(1)
    assert torch.equal(ranks.run(start, 2)[0], table)
    assert table.std() == pytest.approx(1, rel=0.01)
    assert (table == 0).all(dim=1).nonzero().tolist() == [[280_000]]


def test_a_bad_id_names_the_module():
    model = Plain(lambda model, batch: [model.rows(batch["ids"])], rows=nn.Embedding(19, 4))
    with pytest.raises(IndexError, match="has id 19, but table 'rows' has 19 rows"):
        fit(lambda: model, batches=batches)
