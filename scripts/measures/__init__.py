"""One module for each of `benchmark.py`'s measures. Each prints its tables as Markdown."""


def row(cells, heading=False):
    print("|", " | ".join(cells), "|" + ("\n" + "|---" * len(cells) + "|") * heading, flush=True)
