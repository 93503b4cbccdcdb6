"""The batching loop, its scheduler and cache manager, and the process that runs it."""
