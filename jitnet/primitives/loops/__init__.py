"""The primitive behind `ops.scan` and `ops.while_loop`, which holds a graph for one step."""
