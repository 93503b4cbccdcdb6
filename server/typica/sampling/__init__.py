"""The sampling parameters, each sampler stage, and their order."""
