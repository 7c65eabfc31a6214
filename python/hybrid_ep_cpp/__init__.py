"""The top-level name of the native module of DeepEP's `hybrid-ep` branch."""

from deep_ep._hybrid_config import APP_TOKEN_DATA_TYPE, HybridEpConfigInstance

__all__ = ["APP_TOKEN_DATA_TYPE", "UINT8", "UINT16", "HybridEpConfigInstance"]

UINT16, UINT8 = APP_TOKEN_DATA_TYPE
