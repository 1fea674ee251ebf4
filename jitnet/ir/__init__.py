"""The intermediate representation: nodes, their sizes and types, the rewriter, and the reverse pass."""
