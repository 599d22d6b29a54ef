import sys

from vectors import FOLDER

# For `generators` and `tiny_model`.
sys.path.append(str(FOLDER))
