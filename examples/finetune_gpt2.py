"""Fine-tune distilgpt2 on the Zen of Python, with gradient accumulation and clipping.

    pip install transformers
    ringrun -np 2 python examples/finetune_gpt2.py

Each step uses the same 4 sequences however many ranks share them, so `python examples/finetune_gpt2.py`
prints the same losses.
"""

import argparse
import codecs
import contextlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringreduce.torch as hvd

SEQUENCES_PER_STEP, SEQUENCES_PER_PASS, TOKENS = 4, 1, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

hvd.init()
passes, left_over = divmod(SEQUENCES_PER_STEP, SEQUENCES_PER_PASS * hvd.size())
if left_over:
    parser.error("run it on 1, 2 or 4 ranks")

with contextlib.redirect_stdout(None):
    import this
text = AutoTokenizer.from_pretrained(options.model)(codecs.decode(this.s, "rot13"), return_tensors="pt")
sequences = text.input_ids[0].unfold(0, TOKENS, 1)

# Dropout stays off, as it is after loading: each rank would draw other masks than one process does.
model = AutoModelForCausalLM.from_pretrained(options.model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), backward_passes_per_step=passes)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

order = torch.Generator().manual_seed(0)
for step in range(1, options.steps + 1):
    batch = sequences[torch.randint(len(sequences), (SEQUENCES_PER_STEP,), generator=order)]
    optimizer.zero_grad()
    total = torch.zeros(())
    for tokens in batch[hvd.rank() :: hvd.size()].chunk(passes):
        loss = model(tokens, labels=tokens).loss / passes
        loss.backward()
        total += loss.detach()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # The gradients are final here.
    optimizer.step()
    mean_loss = hvd.allreduce(total)
    if hvd.rank() == 0:
        print(f"step {step:2}  loss {mean_loss:.5f}  gradient norm {norm:.4f}")
