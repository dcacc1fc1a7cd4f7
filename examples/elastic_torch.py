"""Classify scikit-learn's handwritten digits, and go on when a rank or a host is lost.

ringrun -np 3 --min-np 1 python examples/elastic_torch.py

Kill one of the ranks while it runs. With `--state-dir DIR`, stop the whole job and start it again.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ringreduce.torch as hvd

EPOCHS = 20
BATCH = 16  # On each rank.
HELD_OUT = 300

hvd.init()
torch.manual_seed(hvd.rank())
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
dataset = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])
sampler = hvd.elastic.ElasticSampler(dataset)
loader = DataLoader(dataset, batch_size=BATCH, sampler=sampler)

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), lr=0.01))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)


@hvd.elastic.run
def train(state):
    while state.epoch < EPOCHS:
        sampler.set_epoch(state.epoch)
        for index, (x, y) in enumerate(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            sampler.record_batch(index, BATCH)
            state.commit()
        hvd.join()  # No sample is repeated, so some ranks may have had a batch fewer.
        schedule.step()
        state.epoch += 1
        state.commit()
        if hvd.rank() == 0:
            print(f"epoch {state.epoch:2} ended on {hvd.size()} ranks")


train(hvd.elastic.TorchState(model, optimizer, schedule=schedule, sampler=sampler, epoch=0))
if hvd.rank() == 0:
    predicted = model.eval()(images[:HELD_OUT]).argmax(1)
    print(f"held-out accuracy {(predicted == labels[:HELD_OUT]).float().mean():.2%}")
