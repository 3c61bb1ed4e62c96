import subprocess
import sys

from torch import arange, nn

from lightning_rec.inference import export

SERVER = """
import sys, torch
from lightning_rec.inference import load

assert load(sys.argv[1]).submit(torch.arange(3)).result().shape == (3, 4)
heavy = "lightning", "pytorch_lightning", "torch._dynamo", "torchrec", "lightning_rec.inference.exporter"
print([name for name in heavy if name in sys.modules])
"""


def test_serving_plain_tensors_loads_no_lightning_dynamo_torchrec_or_exporter(tmp_path):
    export(nn.Embedding(9, 4), (arange(2),), tmp_path / "model.lrec", "int8")
    command = [sys.executable, "-c", SERVER, tmp_path / "model.lrec"]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout == "[]\n"
