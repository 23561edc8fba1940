description: Sampling settings set in some requests and not in others. Looks for bugs in merging them in a batch.
requests:
  - name: sampled
    input_tokens: 64..192
    output_tokens: 16..48
    vary:
      temperature: [null, 0, 0.7, 1.5]
      top_p: [null, 0.5, 1.0]
      presence_penalty: [null, 0.5]
      frequency_penalty: [null, 0.5]
      stream: [true, false]
