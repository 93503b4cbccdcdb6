"""The HTTP routes. Each joins a schema, a plan and a form of output."""
