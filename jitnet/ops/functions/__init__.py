"""The functions of `jn.ops`, as a few lines each on the primitives."""
