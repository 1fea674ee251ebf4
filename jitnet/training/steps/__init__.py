"""The plan of a step (`plan.py`), and the three ways to replay it: on whole samples, in windows, and online."""
