# An embedding model for a retrieval stack, at /v1/embeddings. It stays at its commit until `enginery rebuild`.
model: sentence-transformers/all-MiniLM-L6-v2
validate:
  min_cosine: 0.998
serve:
  aliases: [text-embedding-3-small]
