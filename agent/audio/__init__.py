"""Audio processing: PCM frames, features, endpointing and audio files."""
