description: Window-filling prompts beside short ones that ask for much. Looks for mixed-batch length bugs.
# With a window of 8,192: input up to 7,168, and max_tokens = min(4096, 8192 - input).
requests:
  - name: long
    weight: 1
    input_tokens: 73.25%..87.5%
    output_tokens: 50%
  - name: short
    weight: 3
    input_tokens: {median: 3.66%, p99: 24.4%}
    output_tokens: 50%
