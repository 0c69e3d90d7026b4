"""From a fused graph to an execution plan: storage, offsets, steps, and the driver."""
