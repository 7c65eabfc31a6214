"""The buffers, under the module names of DeepEP 2."""
