"""Other machines, through Dask. `membership` and `machine` run in the caller, and `agent` in each Dask worker."""

try:
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError("cluster: Dask is not installed. Run `pip install '.[dask]'` in compilefarm's folder.") from error
