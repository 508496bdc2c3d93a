# A reranker for a retrieval stack, at /v1/rerank. A query and a document that are too long together are cut to fit.
model: cross-encoder/ms-marco-MiniLM-L6-v2
serve:
  truncate: true
