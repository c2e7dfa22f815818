"""The default strategy: greedy maximisation of a product of gain terms."""
