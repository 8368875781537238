"""Speaker embeddings as evidence: cosine scoring of centered, whitened and pooled vectors."""
