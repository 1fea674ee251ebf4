"""Real-time recurrent learning. `kernels/sensitivities.py` has the equations."""
