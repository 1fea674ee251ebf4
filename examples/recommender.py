"""Matrix factorisation with sparse embeddings, trained to rank what a user liked above a random item (BPR)."""

import numpy as np

import jitnet as jn
from jitnet import ops

USERS, ITEMS, TASTES = 20_000, 5_000, 50
rng = np.random.default_rng(0)
users = rng.integers(USERS, size=300_000)
liked = rng.integers(ITEMS // TASTES, size=len(users)) * TASTES + users % TASTES  # each user has one taste
pairs, test = np.c_[users, liked][:-5000], np.c_[users, liked][-5000:]


class Ranker(jn.Module):
    def __init__(self):
        super().__init__()
        self.users = jn.Embedding(USERS, 32, sparse=True, init=0.05)
        self.items = jn.Embedding(ITEMS, 32, sparse=True, init=0.05)

    def forward(self, pair):
        """By how much the user prefers the item to a random one."""
        user, item = pair[:, 0], pair[:, 1]
        other = ops.floor(ops.random_uniform_like(item) * (ITEMS - 0.01))
        return ops.sum(self.users(user) * (self.items(item) - self.items(other)), axis=1)


x = jn.Input(2)
net = jn.Graph(x, Ranker()(x), seed=0)
jn.Trainer(net, lambda margin: ops.softplus(-margin), jn.Adam(0.02)).fit(pairs, epochs=4, batch_size=512)
print(f"Share of new likes ranked above a random item: {(net.predict(test) > 0).mean():.3f}")
