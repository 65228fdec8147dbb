"""Times the plugin beside its peers. Run `python -m benchmarks --help`."""
