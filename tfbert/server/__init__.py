"""The HTTP server of `tfbert serve`.

A request goes from `app` through its protocol's module and `batching` to a signature of the live `model.Version`.
"""
