"""One module for each command. They import torch only after the input has been checked."""
