"""Training of the speech detector and the vowel classifier that the endpointer uses."""
