"""Speaker recognition: engines, voiceprints, and the checks on a round."""
