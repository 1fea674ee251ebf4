"""The ways to multiply, one in each file. `base.py` has the contract."""
