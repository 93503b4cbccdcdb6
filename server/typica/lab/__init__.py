"""Analyses texts, tunes sampling to resemble them, and holds the playground's files.

These terms are used throughout, and all but the last are measured in nats:

- A token's *surprisal* is the negative logarithm of its probability.
- The *entropy* at a position is the surprisal that the model expects there.
- A token's *deviation* is its surprisal minus that entropy. It is zero for a typical
  token, negative for a likelier one, and positive for a rarer one.
- *REP* is the share of a text's tokens that repeat a recent token.

`summary` and `candidates` serve the server's routes. The other modules are behind
`typica analyze` and `typica tune`, which are clients of a running server.
"""
