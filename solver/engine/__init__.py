"""The plan, the minimisation loop and the backward modes: tensors in, tensors out. Private to the package."""
