"""ASGI middleware. It is plain ASGI, because Starlette's wrapper hides disconnects."""
