"""Make modules ready: from the cache, else from a registry, else by a build."""
