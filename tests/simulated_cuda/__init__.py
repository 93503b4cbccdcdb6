"""A simulated CUDA device, on which the real `--device cuda` path runs with no card.

It knows only the rules that are written here, and runs everything in order: it cannot
show a race.
"""
