description: Mostly short prompts, some long. Looks for trouble batching unequal lengths. Light enough for a CPU.
requests:
  - name: short
    weight: 12
    input_tokens: 40..64
    output_tokens: 4..16
  - name: long-answer
    weight: 2
    input_tokens: 40..64
    output_tokens: {median: 32, p99: 96}
  - name: long-prompt
    weight: 1
    input_tokens: {median: 200, p99: 800}
    output_tokens: 4..16
