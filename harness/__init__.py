"""All that surrounds the training loop. Nothing here holds maths of the method."""
