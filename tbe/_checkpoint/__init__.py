"""Collections in safetensors files. The format is described in docs/file-format.md."""
