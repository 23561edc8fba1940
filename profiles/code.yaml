description: Lengths of real code completion, long in and short out. Looks for prefill overload.
# The median and p99 of the code trace in Azure LLM inference 2023 (Azure/AzurePublicDataset, CC-BY-4.0).
requests:
  - name: code
    input_tokens: {median: 1469, p99: 7436}
    output_tokens: {median: 13, p99: 252}
