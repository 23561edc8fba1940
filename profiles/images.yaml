description: Images of mixed sizes beside plain requests. Looks for faults in a vision encoder's batches. Chat APIs only.
requests:
  - name: plain
    input_tokens: 64..192
    output_tokens: 64
  - name: one-image
    weight: 2
    input_tokens: 64..192
    output_tokens: 64
    images: {size: 224x224..1024x768}
  - name: several-images
    input_tokens: 64..192
    output_tokens: 64
    images: {count: 2..3, size: 224..448}
