"""Build bundles from manifests. Start at `build.py`. Only the command line imports this."""
