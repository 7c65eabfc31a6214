"""What `ferry` and `deep_ep` share between their arguments and the native library: arrays, streams and memory."""
