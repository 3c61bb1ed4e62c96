import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.inference.models import Function, assert_eager, graph_calls, histories


def recurrent(forward):
    return Function(
        forward,
        items=nn.Embedding(9, 4),
        gru=nn.GRU(4, 3, 2, batch_first=True, bidirectional=True),
        lstm=nn.LSTM(4, 5, proj_size=2),
        rnn=nn.RNN(4, 3, nonlinearity="relu", batch_first=True),
    )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_serve_any_length_and_merge(served):
    def forward(m, ids):
        rows = m.items(ids)
        return m.gru(rows)[0][:, -1], m.lstm(rows.transpose(0, 1))[1], m.rnn(rows)

    model = recurrent(forward)
    requests = [(histories(samples, length),) for length in (1, 4, 30) for samples in (1, 3, 1)]
    results, calls = graph_calls(served(model, (histories(5, 4),)), requests)
    assert_eager(results, model, requests)
    assert calls == 3


def test_packed_sequences_serve_any_length_one_by_one(served):
    def forward(m, ids):
        packed = pack_padded_sequence(m.items(ids), (ids != 0).sum(1).cpu(), batch_first=True, enforce_sorted=False)
        whole, _ = pad_packed_sequence(m.gru(packed)[0], batch_first=True, total_length=ids.shape[1])
        return whole, m.lstm(packed)[1][0][-1], pad_packed_sequence(m.rnn(packed)[0])

    model = recurrent(forward)
    with pytest.warns(UserWarning, match="one by one: aten.sort"):
        predictor = served(model, (histories(5, 4),))
    requests = [(histories(samples, length),) for length in (1, 4, 30) for samples in (1, 3)]
    assert_eager(predictor.predict_many(requests), model, requests)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_encoder_treats_each_requests_padding_as_it_would_alone(served):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1, nn.LayerNorm(8))
    nn.init.normal_(encoder.norm.bias)
    model = Function(
        lambda m, ids: m.encoder(m.items(ids), src_key_padding_mask=ids == 0), items=nn.Embedding(9, 8), encoder=encoder
    )
    predictor = served(model, (histories(6, 5),))
    # PyTorch gives zeros at the padding only if that of every sample in the request is at its end.
    padded = [[[3, 4, 0]], [[0, 4, 5]], [[3, 0, 0], [0, 0, 2]], [[1, 2, 3], [0, 0, 0]]]
    requests = [*((torch.tensor(ids),) for ids in padded), (histories(1, 1),), (histories(2, 1),), (histories(2, 40),)]
    results, calls = graph_calls(predictor, requests)
    assert_eager(results, model, requests)
    assert calls == 3
