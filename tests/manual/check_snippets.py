"""Runs each page's snippets in every rank, after what a reader's own script would have defined."""

import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import ringreduce.torch as hvd
from tests.behaviour.libraries import NumPy, Torch, everyones
from tests.manual import snippets

hvd.init()
APART = {"CONTRIBUTING", "launching", "tensorflow"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_ranks_agree(values):
    assert hvd.allgather_object(values) == [values] * hvd.size()


@pytest.mark.parametrize("page", sorted(snippets.PAGES.keys() - APART))
def test_page(page):
    if page == "gpus" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    model, data = torch.nn.Linear(4, 3), TensorDataset(torch.randn(70, 4), torch.arange(70) % 3)

    def step(batch):
        script["optimizer"].zero_grad()
        torch.nn.functional.cross_entropy(model(batch[0] + hvd.rank()), batch[1]).backward()
        script["optimizer"].step()

    script = {"hvd": hvd, "torch": torch, "DataLoader": DataLoader, "model": model, "step": step}
    script |= {"dataset": data, "validation": data, "loader": itertools.repeat(data[:8], 130)}
    script |= {"optimizer": (plain := torch.optim.SGD(model.parameters(), 0.1))}
    assert list(snippets.run(page, script | {"scaler": torch.amp.GradScaler("cpu")}))
    if type(plain) is not torch.optim.SGD:
        step(data[:8])
    assert_ranks_agree(model.weight.tolist())
    assert page != "timeline" or hvd.rank() or Path("trace.json").stat().st_size


@pytest.mark.parametrize("lib", [NumPy(), Torch()])
def test_the_collective_that_contributing_adds(lib, monkeypatch):
    script = {"hvd": hvd, "everyone": hvd.global_process_set, "everyones": everyones}
    assert list(snippets.run("CONTRIBUTING", script))
    monkeypatch.setattr(lib.hvd, "shift", partial(script["shift"], lib.hvd.allreduce.__self__), raising=False)
    script["test_shift"](lib)


def test_tensorflow():
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    model, x, y = (
        keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]),
        *map(tf.random.normal, [(8, 4), (8, 1)]),
    )
    script = {"tf": tf, "keras": keras, "model": model, "x": x, "y": y}
    script |= {"loss_of": keras.losses.MeanSquaredError(), "optimizer": keras.optimizers.SGD()}
    for _ in snippets.run("tensorflow", script):
        script["train"](x, y)  # After the first, it is traced already.
        assert_ranks_agree(model.get_weights()[0].tolist())
