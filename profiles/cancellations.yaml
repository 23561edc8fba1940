description: Clients that hang up before, at and after the first token. Looks for crashes and leaks on abort.
requests:
  - name: stays
    weight: 3
    input_tokens: 64..192
    output_tokens: 64
  - name: leaves-at-once
    input_tokens: 64..192
    output_tokens: 64
    cancel: {share: 0.9, after_tokens: 0}
  - name: leaves-at-first-token
    input_tokens: 64..192
    output_tokens: 64
    cancel: {share: 0.9, after_tokens: 1}
  - name: leaves-mid-stream
    input_tokens: 64..192
    output_tokens: 64
    cancel: {share: 0.9, after_tokens: 2..48}
