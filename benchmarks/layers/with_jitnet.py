"""jitnet's side of `jitnet bench layers`.

A pass is timed as it runs inside a network: the replay of its plan, without the copies into and out of the plan.
"""

from collections.abc import Callable

import numpy as np
from jitnet.benchmarks.harness.turns import microseconds
from jitnet.benchmarks.layers.catalogue import Piece

from jitnet.compiler.padding import padded_to
from jitnet.networks.internals import internals_of
from jitnet.networks.network import one_or_list
from jitnet.networks.passes import RoundTrip
from jitnet.training.optim.base import as_optimizer


class Engine:
    device = "cpu"

    def load(self, piece: Piece) -> dict[str, list[np.ndarray]]:
        """For each way in which the engine can run the piece, the results by which to check it."""
        net, batch = piece.network().to(self.device), piece.shape[0]
        inputs, dy = piece.arrays(net)
        self.parts: dict[str, Callable[[], object]]
        if piece.optimizer:
            before, optimizer = net.state_dict(), as_optimizer(piece.optimizer)
            net.set_gradients(before)
            optimizer.step(net)
            self.parts = {"forward_us": lambda: optimizer.step(net)}
            return {"": [after - before[key] for key, after in net.state_dict().items()]}
        graph = padded_to(internals_of(net).timeline, None)
        plan = RoundTrip(internals_of(net).store, graph, batch, [True] * piece.inputs, training=True)
        results = [
            *plan.forward(internals_of(net).check_inputs(one_or_list(inputs)), 0),
            *plan.backward([dy]),
            *net.gradients().values(),
        ]
        self.parts = {
            "forward_us": lambda: plan.forward_program.run(batch),
            "backward_us": lambda: plan.backward_program.run(batch),
        }
        return {"": results}

    def time(self, variant: str) -> dict[str, float]:
        return {name: microseconds(part) for name, part in self.parts.items()}
