"""BPE-dropout: tokenizing with merges skipped at random, under a seed."""
