"""What the benchmark suite times: the `baselines`, each of the panel's `networks`, and the long-running `commands`."""
