"""What runs inside a server's process. It never imports the compiler or the HTTP client."""
