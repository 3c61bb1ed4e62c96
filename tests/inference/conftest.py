import pytest
import torch

from lightning_rec.data.encoding import Encoding
from lightning_rec.data.rows import encode_rows
from lightning_rec.inference import export, load
from lightning_rec.ranker import Ranker
from tests.inference.models import Scorer, raw_rows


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


@pytest.fixture(scope="session")
def ranker(tmp_path_factory):
    """A reference ranker for rows of ``user``, ``price`` and ``tags``, and the path of its export."""
    torch.manual_seed(0)
    encoding = Encoding("liked", ["0", "1"], {"price": [1.0, 0.5]}, {"user": 50}, {"tags": 20}, "|")
    model, path = Ranker(encoding=encoding.to_dict()).eval(), tmp_path_factory.mktemp("ranker") / "model.lrec"
    model.configure_model()
    for table in model.embeddings.parameters():
        torch.nn.init.normal_(table)
    export(model, tuple(encode_rows(encoding, raw_rows(4))[:2]), path)
    return model, path
