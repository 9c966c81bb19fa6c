"""Applying a manifest's patches to a private copy of its sources."""
