"""One cause a file, with its explain page beside it. Each file's `RULE` is a pure function of the evidence."""
