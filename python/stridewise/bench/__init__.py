"""Times the operators beside PyTorch and beside the limits of the machine."""
