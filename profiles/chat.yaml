description: Lengths of real chat traffic. Looks for the level at which ordinary use exhausts the KV cache.
# The median and p99 of the conversation trace in Azure LLM inference 2023 (Azure/AzurePublicDataset, CC-BY-4.0).
requests:
  - name: chat
    input_tokens: {median: 1020, p99: 4142}
    output_tokens: {median: 129, p99: 601}
