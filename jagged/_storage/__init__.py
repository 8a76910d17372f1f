"""Files: replaced whole, in the safetensors format."""
