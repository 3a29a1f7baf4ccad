"""Our own Adam, against torch's."""

import torch

from mechstat.stats.fitting import Adam, minimise


def test_adam_takes_torchs_steps():
    def loss(values):
        return (values - torch.arange(3)).pow(4).sum()

    theirs = torch.full((3,), 0.5, dtype=torch.float64, requires_grad=True)
    ours = minimise(loss, theirs, Adam(steps=7, rate=0.1))
    optimiser = torch.optim.Adam([theirs], lr=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 7)
    for _ in range(7):
        (theirs.grad,) = torch.autograd.grad(loss(theirs), theirs)
        optimiser.step()
        schedule.step()
    torch.testing.assert_close(ours, theirs.detach())
