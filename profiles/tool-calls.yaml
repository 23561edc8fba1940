description: Tool calls and their results beside plain requests. Looks for broken parsers and grammars. Chat APIs only.
requests:
  - name: plain
    input_tokens: 64..192
    output_tokens: 64
  - name: forced-call
    input_tokens: 64..192
    output_tokens: 128
    tools: 1..4
    vary: {tool_choice: [required, get_order]}
  - name: agent
    weight: 2
    input_tokens: 48..160
    output_tokens: 128
    tools: 4
    tool_choice: auto
    turns: 2..4
