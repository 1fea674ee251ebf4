"""Networks: layers joined up, with their parameters and plans."""
