"""BPE-dropout tokenizes a text with some merges skipped at random, under a seed.

A *word* is a stretch of text that the pre-tokenizer cuts off, and merges stay within
it. A *symbol* is a token from which merging starts, usually one character or byte.
A merge's *rank* is its place in the tokenizer's list of merges, and the lowest is best.
"""
