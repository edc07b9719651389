"""The vision encoder, which turns a tile's pixels into embeddings for the decoder."""
