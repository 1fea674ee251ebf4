"""The commands that train whole models: `train`, `shapes`, `race`, `memory` and `ranks`."""
