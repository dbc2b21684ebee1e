"""The parameter shapes of GPT-2 124M and GPT 1.3B, with a joint query-key-value matrix."""


def gpt(layers, hidden, vocabulary=50304, positions=1024):
    norm = [(hidden,), (hidden,)]
    attention = [(hidden, 3 * hidden), (3 * hidden,), (hidden, hidden), (hidden,)]
    mlp = [(hidden, 4 * hidden), (4 * hidden,), (4 * hidden, hidden), (hidden,)]
    tables = [(vocabulary, hidden), (positions, hidden)]
    return tables + (norm + attention + norm + mlp) * layers + norm


TREES = {"gpt2-124m": gpt(12, 768), "gpt-1.3b": gpt(24, 2048)}
