"""Whatever updates the weights. Each file in a framework's folder is one engine, for both `check` and `watch`."""
