"""Integer class labels, for modules that must not import torch."""

NO_CLASS = -1  # the label of a padding box, or of a class that was not requested
