"""The settings of a run, from its config file, the command line and the defaults."""
