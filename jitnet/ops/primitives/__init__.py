"""The few operations that all others are made of. Each has its shape rule, its kernel calls and its derivative."""
