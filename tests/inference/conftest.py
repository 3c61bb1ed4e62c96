import pytest
import torch

from lightning_rec.inference import export, load
from tests.inference.models import Scorer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """These tensors are tiny, and on a busy machine threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def served(tmp_path):
    """Exports a model and returns its predictor."""

    def serve(model, example, **options):
        export(model, example, tmp_path / "model.lrec", **options)
        return load(tmp_path / "model.lrec")

    return serve


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    """A model in eval mode, and the path of its export in two shards."""
    torch.manual_seed(0)
    model, path = Scorer().eval(), tmp_path_factory.mktemp("scorer") / "model.lrec"
    export(model, Scorer.request(4), path, shards=2)
    return model, path
