description: Small uniform requests. Looks for a limit on concurrency alone.
requests:
  - name: short
    input_tokens: 64
    output_tokens: 16
