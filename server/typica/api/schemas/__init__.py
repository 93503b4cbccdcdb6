"""The bodies of requests, as pydantic models. Each field is declared once, here."""
