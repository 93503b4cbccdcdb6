"""Submits a request to the engine, and turns its events into an HTTP response."""
