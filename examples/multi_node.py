"""Your own module, optimizer and loop on any number of ranks.

mpirun -n 2 python examples/multi_node.py [ZERO_STAGE [NEW_CHECKPOINT_FOLDER]]
"""

import sys

import torch
from torch import nn

from trainkit import MultiNodeConfig, MultiNodeTrainer

stage, *folder = sys.argv[1:] or ["2"]

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

trainer = MultiNodeTrainer(MultiNodeConfig(zero_stage=int(stage)), optimizer)
trainer.initialize_environment()
trainer.register_parameters(model)

data = torch.Generator().manual_seed(trainer.rank)  # Each rank reads other examples.
for _step in range(50):
    for _micro_batch in range(2):
        inputs = torch.randn(32, 16, generator=data).to(trainer.device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
    trainer.optimizer_step(accumulation_steps=2)

if folder and trainer.should_save_checkpoint():
    trainer.save_checkpoint(folder[0])
if trainer.rank == 0:
    print(f"loss {loss.item():.3f}")
    print(trainer.get_training_stats())
    print(trainer.get_memory_usage()["total"])
