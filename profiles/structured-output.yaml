description: Two JSON schemas beside plain requests. Looks for grammar crashes and cross-talk. Not for Triton.
requests:
  - name: plain
    weight: 2
    input_tokens: 64..192
    output_tokens: 64
  - name: verdict-schema
    input_tokens: 64..192
    output_tokens: 64
    params:
      response_format:
        type: json_schema
        json_schema:
          name: verdict
          schema:
            type: object
            properties:
              mood: {type: string, enum: [calm, tense, joyful]}
              readable: {type: boolean}
            required: [mood, readable]
            additionalProperties: false
  - name: list-schema
    input_tokens: 64..192
    output_tokens: 96
    params:
      response_format:
        type: json_schema
        json_schema:
          name: keywords
          schema:
            type: object
            properties:
              keywords: {type: array, items: {type: string}, maxItems: 4}
            required: [keywords]
            additionalProperties: false
