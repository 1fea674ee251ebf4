"""`jitnet train --forecast`: all the steps ahead, with a band, for one series or many."""
