"""The collections that users call. Each holds an engine."""
