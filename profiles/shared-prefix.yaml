description: A few hot prefixes and more cold ones than a cache holds. Looks for KV-reuse and eviction bugs.
requests:
  - name: hot
    weight: 2
    input_tokens: 30%..40%
    output_tokens: 16..64
    shared_prefix: {tokens: 25%, pool: 4}
  - name: cold
    weight: 1
    input_tokens: 30%..40%
    output_tokens: 16..64
    shared_prefix: {tokens: 25%, pool: 512}
