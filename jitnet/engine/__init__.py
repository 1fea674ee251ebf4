"""Parameters, workspaces and plans: what turns layers into a list of kernel calls."""
