"""The device's kernels, for torch's operators and for ours. Importing a module registers its own."""
