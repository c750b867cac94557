"""Any vector field as a function of the state, with its solver's steps and its forcing."""
