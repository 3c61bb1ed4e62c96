"""The toy model on the meta device, with one table of any size."""

import torch

from tests.support.toy import Toy

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

META = torch.device("meta")


class Large(Toy):
    def __init__(self, rows, optimizer=None, **config):
        super().__init__(optimizer, device=META)
        table = EmbeddingBagConfig(rows, 8, "weighted", feature_names=["w"], **config)
        self.weighted = EmbeddingBagCollection([table], is_weighted=True, device=META)
