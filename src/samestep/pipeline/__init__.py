"""Records, replays, and runs the experiments that the rules ask for. It knows no cause by name."""
