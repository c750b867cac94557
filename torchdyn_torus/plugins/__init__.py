"""The callbacks, and all knowledge of the insides of Lightning."""
