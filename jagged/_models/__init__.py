"""What a model needs around its tables: histories, negative samples and retrieval."""
