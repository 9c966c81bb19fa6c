"""Turns manifests into bundles. Only the command line imports this package."""
