"""Pure values and rules. Nothing here touches a file, a socket or the environment."""
