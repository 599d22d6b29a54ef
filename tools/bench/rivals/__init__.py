"""The lossless rivals, one file each, from their makers' packages."""
