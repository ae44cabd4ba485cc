"""What the commands do. The command line and the Python API are both thin layers over these functions."""
