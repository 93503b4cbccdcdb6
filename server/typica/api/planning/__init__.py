"""Turns a validated body into a request for the engine.

Planning renders, tokenizes and writes grammars, so it runs in a thread. It knows
nothing about the shape of the response.
"""
