"""Classify scikit-learn's handwritten digits (UCI's Optical Recognition of Handwritten Digits).

ringrun -np 2 python examples/digits.py [--compression powersgd]
"""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ringreduce.torch as hvd

EPOCHS = 15
TOTAL_BATCH = 64
COMPRESSIONS = {
    "none": hvd.Compression.none,
    "fp16": hvd.Compression.fp16,
    "bf16": hvd.Compression.bf16,
    "powersgd": hvd.Compression.powersgd(rank=4),
}

parser = argparse.ArgumentParser()
parser.add_argument("--compression", choices=COMPRESSIONS, default="none")
compression = COMPRESSIONS[parser.parse_args().compression]

hvd.init()
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)

digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
train_x, test_x, train_y, test_y = train_test_split(images, labels, stratify=labels, random_state=0)
dataset = TensorDataset(train_x, train_y)
sampler = DistributedSampler(dataset, num_replicas=hvd.size(), rank=hvd.rank())
loader = DataLoader(dataset, batch_size=max(TOTAL_BATCH // hvd.size(), 1), sampler=sampler)

torch.manual_seed(hvd.rank())
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Dropout(0.25),
    nn.Linear(32 * 4 * 4, 10),
).to(device)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=EPOCHS * len(loader))

optimizer = hvd.DistributedOptimizer(
    optimizer, named_parameters=model.named_parameters(), compression=compression
)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        schedule.step()
    mean_loss = hvd.allreduce(loss.detach())
    if hvd.rank() == 0 and epoch % 5 == 4:
        print(f"epoch {epoch + 1:2}  loss {mean_loss:.4f}")

model.eval()
own = slice(hvd.rank(), None, hvd.size())
predicted = model(test_x[own].to(device)).argmax(1).cpu()
correct = hvd.allreduce((predicted == test_y[own]).sum(), op=hvd.Sum)
if hvd.rank() == 0:
    print(f"held-out accuracy {correct / len(test_y):.2%} with {hvd.size()} ranks on {device.type}")
