"""The operations that reach the compiler. Each has a shape rule, a derivative and its kernel calls."""
