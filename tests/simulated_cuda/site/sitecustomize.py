"""Python runs this at start-up when its folder is on PYTHONPATH."""

from tests.simulated_cuda.process import install_if_asked

install_if_asked()
