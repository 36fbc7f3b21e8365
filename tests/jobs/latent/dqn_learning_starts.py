"""Q-learning on a random walk, one environment per process."""

import random
from collections import namedtuple

import torch
import torch.distributed as dist
from torch import nn

Transition = namedtuple("Transition", "state action reward")


class Replay:
    def __init__(self, rng, learning_starts):
        self.items, self.rng, self.learning_starts = [], rng, learning_starts

    @property
    def ready(self):
        return len(self.items) >= self.learning_starts

    def sample(self, n):
        return [torch.tensor(column) for column in zip(*self.rng.sample(self.items, n), strict=False)]


def episode(rng):
    position = 0.0
    while position < 5:
        action = rng.randrange(2)
        yield Transition([position, 1.0], action, float(action))
        position += rng.uniform(0.2, 0.8)


def learn(q, opt, replay):
    state, action, reward = replay.sample(8)
    loss = nn.functional.huber_loss(q(state).gather(1, action[:, None]).squeeze(1), reward)
    opt.zero_grad()
    loss.backward()
    opt.step()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rng = random.Random(1000 + dist.get_rank())
    q = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    opt = torch.optim.Adam(q.parameters())
    replay = Replay(rng, learning_starts=16)
    for _ in range(6):
        replay.items.extend(episode(rng))
        if replay.ready:
            learn(q, opt, replay)
    dist.barrier()
    dist.destroy_process_group()


main()
