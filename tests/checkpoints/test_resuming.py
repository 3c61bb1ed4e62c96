import pytest

from tests.checkpoints.resuming import adagrad, adam, momentum, split, train, uninterrupted
from tests.ranks import run
from tests.toy import Toy, assert_same

OPTIMIZERS = [adagrad, adam, momentum, split]
MIXED = {"shared": "row_wise", "mean": "table_wise", "history": "row_wise", "tiny": "data_parallel"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Step 5 of 10, mid-epoch, from two ranks, for each optimizer."""
    root = tmp_path_factory.mktemp("saved")
    run(lambda: [train(Toy(o), 2, MIXED, save_in=root / o.__name__) for o in OPTIMIZERS])
    return {o: root / o.__name__ / "step=5.ckpt" for o in OPTIMIZERS}


@pytest.mark.parametrize(
    ("world", "plans"),
    [(1, ["auto"]), (2, ["column_wise", "data_parallel"]), (3, ["row_wise", "table_wise"])],
)
def test_five_steps_on_two_ranks_and_five_under_another_plan_equal_ten(saved, world, plans):
    cases = [(o, plan) for o in OPTIMIZERS for plan in plans if (o, plan) != (split, "column_wise")]

    def resume_each():
        return [train(Toy(o, seed=1), world, plan, resume=saved[o]) for o, plan in cases]

    for results in run(resume_each, world=world):
        for (optimizer, _), result in zip(cases, results, strict=True):
            assert_same(result, uninterrupted(optimizer))
