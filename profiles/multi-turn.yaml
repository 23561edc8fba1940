description: Conversations that grow with the server's own answers. Looks for faults in reusing a history.
requests:
  - name: conversation
    input_tokens: 48..160
    output_tokens: 16..64
    turns: 2..6
