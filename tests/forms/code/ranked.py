import torch
import torch.distributed as dist
from visits import visit


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


def fit(config, trial, spread):
    dist.init_process_group("gloo")
    model = spread(make_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(trial.rank)
    for epoch in trial.epochs(model=model, optimizer=optimizer):
        visit(config, epoch, last_rank=trial.rank == trial.ranks - 1)
        loss = model(torch.randn(8, 4)).sub(5).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if trial.rank == 0:
            trial.report(loss=loss)
    dist.destroy_process_group()


def ddp(config, trial):
    fit(config, trial, torch.nn.parallel.DistributedDataParallel)


def fsdp(config, trial):
    from torch.distributed.fsdp import fully_shard

    fit(config, trial, fully_shard)
