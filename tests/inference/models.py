"""Small models, each with a function that draws a request for it."""

from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import nn

import lightning_rec  # noqa: F401  (must come before TorchRec)

# isort: split
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)

ROWS = {"user": 41, "genre": 3, "liked": 29, "seen": 29, "query": 17}


def bags(count, longest=4):
    """Lengths of which about a third are 0, and now and then all."""
    return torch.randint(-1, longest + 1, (count,)).clamp(min=0) * (torch.rand(()) > 0.1)


def features(keys, samples, weighted=False):
    lengths = bags(len(keys) * samples)
    counts = lengths.view(len(keys), -1).sum(1).tolist()
    values = torch.cat([torch.randint(ROWS[key], (count,)) for key, count in zip(keys, counts, strict=True)])
    return KeyedJaggedTensor(list(keys), values, torch.rand(len(values)) if weighted else None, lengths.int())


def pooled_table(name, dim, keys, pooling=PoolingType.SUM):
    rows = ROWS[keys[0]]
    return EmbeddingBagConfig(
        name=name, num_embeddings=rows, embedding_dim=dim, feature_names=keys, pooling=pooling, init_fn=nn.init.normal_
    )


class Collections(nn.Module):
    """Sums, means, weights and sequences, with a shared table, a shared feature and odd widths."""

    def __init__(self):
        super().__init__()
        self.pooled = EmbeddingBagCollection(
            [
                pooled_table("users", 8, ["user"]),
                pooled_table("movies", 5, ["seen", "liked"], PoolingType.MEAN),
                pooled_table("genres", 4, ["genre"], PoolingType.MEAN),
                pooled_table("user_bias", 1, ["user"]),
            ]
        )
        self.weighted = EmbeddingBagCollection([pooled_table("words", 6, ["query"])], is_weighted=True)
        self.sequences = EmbeddingCollection(
            [
                EmbeddingConfig(name="history", num_embeddings=29, embedding_dim=7, feature_names=["liked", "seen"]),
                EmbeddingConfig(name="tags", num_embeddings=3, embedding_dim=7, feature_names=["genre"]),
            ]
        )
        self.head = nn.Sequential(nn.Linear(3 + 23 + 6 + 21, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, dense, sparse, query):
        pooled, sequences = self.pooled(sparse), self.sequences(sparse)
        recent = sequences["seen"].to_padded_dense(3).flatten(1)
        joined = torch.cat([dense, pooled.values(), self.weighted(query)["query"], recent], dim=1)
        return {"score": self.head(joined).squeeze(1), "pooled": pooled, "sequences": sequences}

    @staticmethod
    def request(samples):
        sparse = features(["user", "genre", "liked", "seen"], samples)
        return torch.randn(samples, 3), sparse, features(["query"], samples, weighted=True)


class Plain(nn.Module):
    """Every way to call ``nn.Embedding`` and ``nn.EmbeddingBag``."""

    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(41, 8)
        self.history = nn.Embedding(29, 5, padding_idx=0)
        self.grid = nn.EmbeddingBag(29, 6, mode="mean", padding_idx=2)
        self.words = nn.EmbeddingBag(17, 4, mode="sum", padding_idx=-1)
        self.genres = nn.EmbeddingBag(3, 7, mode="mean", include_last_offset=True)
        self.head = nn.Linear(8 + 5 + 6 + 4 + 7, 1)

    def forward(self, user, history, words, word_offsets, word_weights, genres, genre_offsets):
        parts = [
            self.users(user),
            self.history(history).sum(1),
            self.grid(history),
            self.words(words, word_offsets, word_weights),
            self.genres(genres % 3, genre_offsets),
        ]
        return self.head(torch.cat(parts, dim=1)), self.history(words)

    @staticmethod
    def request(samples):
        words, genres = (nn.functional.pad(bags(samples).cumsum(0), (1, 0)) for _ in range(2))
        return (
            torch.randint(41, (samples,)),
            torch.randint(29, (samples, 3)),
            torch.randint(17, (int(words[-1]),)),
            words[:-1],
            torch.rand(int(words[-1])),
            torch.randint(100, (int(genres[-1]),)),
            genres,
        )


class Scorer(nn.Module):
    """The least that is worth serving."""

    def __init__(self):
        super().__init__()
        self.tables = EmbeddingBagCollection([pooled_table("users", 8, ["user"]), pooled_table("movies", 8, ["seen"])])
        self.head = nn.Linear(2 + 16, 1)

    def forward(self, dense, sparse):
        return self.head(torch.cat([dense, self.tables(sparse).values()], dim=1)).squeeze(1)

    @staticmethod
    def request(samples):
        return torch.randn(samples, 2), features(["user", "seen"], samples)


class Function(nn.Module):
    """Some modules, and a function of them and the inputs."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def plain(result):
    """A result as dicts and tensors, which ``assert_close`` can compare."""
    if isinstance(result, JaggedTensor):
        return {"values": result.values(), "lengths": result.lengths()}
    if isinstance(result, KeyedTensor):
        return result.to_dict()
    if isinstance(result, dict):
        return {key: plain(value) for key, value in result.items()}
    return [plain(value) for value in result] if isinstance(result, tuple | list) else result


def assert_eager(results, model, requests):
    """Each result is the one that the model gives for that request alone."""
    with torch.no_grad():
        expected = [model.eval()(*request) for request in requests]
    torch.testing.assert_close(plain(list(results)), plain(expected))


def histories(samples, length):
    """Ids below 9, padded at the end with zeros."""
    return torch.randint(1, 9, (samples, length)) * (torch.arange(length) <= torch.randint(length or 1, (samples, 1)))


def graph_calls(predictor, requests):
    """The results of ``predict_many``, and how many calls of any graph it made."""
    with ExitStack() as stack:
        spies = [stack.enter_context(patch.object(g, "forward", wraps=g.forward)) for g in predictor._program.graphs]
        return predictor.predict_many(requests), sum(spy.call_count for spy in spies)


def raw_rows(count):
    return [{"user": f"u{row}", "price": row / 2, "tags": ["a", "b", "c"][: row % 4]} for row in range(count)]
