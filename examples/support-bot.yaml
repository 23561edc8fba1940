# yaml-language-server: $schema=../profiles/schema.json
description: A support bot with a few system prompts, impatient users and the odd pasted document.
requests:
  - name: conversation
    weight: 9
    input_tokens: {median: 600, p99: 1500}
    output_tokens: 30..200
    shared_prefix: {tokens: 400, pool: 3}
    turns: 1..4
    cancel: {share: 0.1, after_tokens: 0..20}
    vary: {temperature: [0, 0.7]}
  - name: document
    input_tokens: 50%..90%
    output_tokens: 256
    params: {temperature: 0}
