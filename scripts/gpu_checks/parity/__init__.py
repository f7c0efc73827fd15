"""The device gives the results of the CPU."""
