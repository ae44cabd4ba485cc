"""The commands as Python functions, for scripts and notebooks. `tfbert` itself offers their names."""
