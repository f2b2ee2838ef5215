"""`solve`, the protocol that every solver follows, and the built-in ones."""
