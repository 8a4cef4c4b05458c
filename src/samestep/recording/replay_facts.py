"""The names of the Settings in which a replayed rank tells what became of the snapshot."""

CHANGED = "snapshot changed"  # a number of the script's that it replaced
DEVICE = "snapshot device"  # that the weights are on now
MISSING = "snapshot lacks"  # something that the step depends on
HELD_BEFORE = "snapshot holds NaN"  # a tensor that was not finite before the step
SAMPLES = "snapshot samples"  # for each forward pass: the batch's size, and its indices in the dataset
ROWS = "non-finite rows"
BUFFER = "non-finite buffer"
