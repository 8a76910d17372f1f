"""Collections in safetensors files. The format is described in docs/storage.md."""
