"""What an experiment is, and those that several rules share. They ask a Lab for runs, and start none themselves."""
