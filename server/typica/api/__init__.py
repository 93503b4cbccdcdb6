"""The HTTP process: everything between a client's socket and the link to the engine.

A request passes through `middleware` to one of the `routes`, which reads its body as
one of the `schemas`. `planning` turns that body into a request for the engine, and
`output` turns the engine's events into the response. `memory` bounds what all open
requests hold together.
"""
