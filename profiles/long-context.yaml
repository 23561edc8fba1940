description: Prompts that nearly fill the window. Looks for token-budget crashes and a full KV cache.
requests:
  - name: long
    input_tokens: 80%..95%
    output_tokens: 64..256
